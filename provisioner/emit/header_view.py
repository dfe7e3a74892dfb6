"""A prefix's headers as programs see them: torch's private fmt and protobuf serve only where the user has none.

No flag puts a folder behind the system's in every build system, and one that did would put torch's own headers
there too. So the view links to all else, and has a small header in place of each private one.
"""

from __future__ import annotations

import posixpath
from collections.abc import Iterable

FOLDER = "share/provision/include"
MARK = f"{FOLDER}/.ok"
# By folder, a header that every version has. All of a library's headers must come from one place.
_PRIVATE = {"fmt": "fmt/format.h", "google": "google/protobuf/message.h"}
# Not marked as a system header, or -MMD would leave the user's own copy out of a build's dependencies.
_FORWARDER = """#if !__has_include_next(<{usual}>)
#include "{private}"
#elif __has_include_next(<{header}>)
#include_next <{header}>
#else
{otherwise}
#endif
"""
# Projects test for the newer name with __has_include, which the view cannot deny.
_OLDER_NAMES = {"fmt/base.h": "#include_next <fmt/core.h>"}


def view_of(paths: Iterable[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Its links and its files, for a prefix with these paths. Both are empty if nothing would be hidden."""
    links, files = {}, {}
    for path in paths:
        header = path.removeprefix("include/")
        top = header.partition("/")[0]
        if header != path and top in _PRIVATE:
            private = posixpath.relpath(f"/{path}", posixpath.dirname(f"/{FOLDER}/{header}"))
            otherwise = _OLDER_NAMES.get(
                header, f'#error "Your own copy of {top} has no {header}, and torch\'s cannot be mixed in."'
            )
            files[f"{FOLDER}/{header}"] = _FORWARDER.format(
                otherwise=otherwise, usual=_PRIVATE[top], header=header, private=private
            )
        elif header != path:
            links[f"{FOLDER}/{top}"] = f"../../../include/{top}"
    return (links, files | {MARK: ""}) if files else ({}, {})
