"""What each system's linker and loader want to be told."""

from __future__ import annotations

import re
from collections.abc import Iterable

from provisioner.emit.quoting import cannot_carry
from provisioner.model.platform import LINUX, MACOS


class GnuLinker:
    origin = "$ORIGIN"
    module_args: tuple[str, ...] = ("-shared",)

    def keep_args(self, names: Iterable[str]) -> list[str]:
        """One word, so that no build system can reorder it or drop a part as a duplicate."""
        return [f"-Wl,--push-state,--no-as-needed,{','.join(f'-l{name}' for name in names)},--pop-state"]

    def rpath_args(self, folders: Iterable[str]) -> list[str]:
        # DT_RPATH, not DT_RUNPATH: it beats LD_LIBRARY_PATH, and serves what the libraries dlopen.
        args = ["-Wl,--disable-new-dtags"]
        for folder in dict.fromkeys(folders):
            tokens = r":|\$(ORIGIN|LIB|PLATFORM)(?![A-Za-z0-9_])|\$\{(ORIGIN|LIB|PLATFORM)\}"
            if found := re.search(tokens, folder.removeprefix(self.origin)):
                verb = "splits an rpath at" if found[0] == ":" else "replaces"
                raise cannot_carry(
                    "An rpath", folder, f"the loader {verb} {found[0]!r}, and has no escape for it"
                )
            args += self.with_path("-rpath", folder)
        return args

    def with_path(self, option: str, path: str) -> list[str]:
        """-Wl splits at commas. --for-linker is -Xlinker in one word, which no tool drops as a duplicate."""
        return [f"--for-linker={option}={path}" if "," in path else f"-Wl,{option},{path}"]


class AppleLinker:
    origin = "@loader_path"
    module_args = ("-bundle", "-undefined", "dynamic_lookup")

    def keep_args(self, names: Iterable[str]) -> list[str]:
        return []  # It drops no library.

    def rpath_args(self, folders: Iterable[str]) -> list[str]:
        return [arg for folder in dict.fromkeys(folders) for arg in self.with_path("-rpath", folder)]

    def with_path(self, option: str, path: str) -> list[str]:
        return [f"--for-linker={option}", f"--for-linker={path}"] if "," in path else [f"-Wl,{option},{path}"]


Linker = GnuLinker | AppleLinker
LINKERS: dict[object, Linker] = {LINUX: GnuLinker(), MACOS: AppleLinker()}


def is_anchored(entry: str) -> bool:
    """Whether an rpath entry means the same folder wherever the program is run."""
    return entry.startswith(("/", "$ORIGIN", "${ORIGIN}", "@"))
