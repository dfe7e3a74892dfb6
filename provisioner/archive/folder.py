"""Files that lie unpacked on this machine, taken as if they were an archive."""

from __future__ import annotations

import os
import posixpath
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from provisioner.archive.unpack import make_folders
from provisioner.store.manifest import Contents, measure


class Folder(NamedTuple):
    # By the name that each would have in a wheel or zip.
    files: dict[str, Path]
    sha256: str
    # Whether nobody writes over its libraries, which a hard link would carry into the prefix.
    may_link: bool = True


def link_files(
    source: Folder, places: dict[str, str], wanted: Callable[[str], bool], folder: Path
) -> Contents:
    """Hard links or copies, so that they outlive the folder that they came from."""
    contents = Contents(source.sha256, skipped=[path for path in places if not wanted(path)])
    libraries = [member for path, member in places.items() if path.startswith("lib/")]
    contents.library_folder = posixpath.dirname(libraries[0]) if libraries else None
    taken = list(filter(wanted, places))
    make_folders(folder, taken)
    for path in taken:
        take = link_or_copy if source.may_link and path.startswith("lib/") else shutil.copy
        take(source.files[places[path]].resolve(), folder / path)
        contents.files[path] = measure(folder / path)
    return contents


def link_or_copy(source: Path | str, destination: Path | str) -> None:
    try:
        os.link(source, destination)
    except OSError:  # Another user's file, another file system, or one without hard links.
        shutil.copy(source, destination)
