"""What a flat lib/ folder still lacks. A copy elsewhere on this machine never satisfies a need."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from provisioner import libraries
from provisioner.elf.reader import Elf, read_elf
from provisioner.errors import IntegrityError
from provisioner.model.platform import Platform


class Closure:
    def __init__(self, folder: Path, platform: Platform) -> None:
        self.folder = folder
        self._platform = platform
        self.libraries: dict[str, Elf] = {}

    def scan(self, archive: str, filenames: Iterable[str]) -> None:
        """Read the libraries that `archive` has just added."""
        for filename in sorted(filenames):
            try:
                elf = read_elf(self.folder / filename)
            except IntegrityError as error:
                raise IntegrityError(f"In {archive}, {error}") from error
            if elf.machine != self._platform.processor.elf_name:
                raise IntegrityError(
                    f"In {archive}, {filename} is for {elf.machine}, not for {self._platform}.",
                    "Choose the archive for this platform, or name the archive's own with --platform.",
                )
            self.libraries[filename] = elf

    def missing(self) -> dict[str, list[str]]:
        """Each name that neither the folder, the system nor the driver has, with those who need it."""
        present = {path.name for path in self.folder.iterdir()}
        present.update(elf.soname for elf in self.libraries.values() if elf.soname)
        missing: dict[str, list[str]] = {}
        for filename, elf in self.libraries.items():
            for name in elf.needed:
                if name not in present and not libraries.is_system(name) and not libraries.is_driver(name):
                    missing.setdefault(name, []).append(filename)
        return missing

    def missing_parts(self) -> dict[str, list[str]]:
        """Like `missing`, for bundled libraries that came without any of what they open with dlopen.

        Some zips were made by following DT_NEEDED, and so hold libcudnn but not its parts.
        """
        filenames = list(self.libraries)
        linked = {
            name for each, elf in self.libraries.items() if libraries.is_torch(each) for name in elf.needed
        }
        return {
            f"lib{pattern}.so": [opener]
            for opener in filenames
            for owner, pattern, _ in libraries.OPENED
            if owner == libraries.stem(opener)
            and owner in ("cudnn", "nvrtc", "nvshmem_host")
            and not set(libraries.opened_by(opener, filenames)) - linked
        }
