"""The dynamic symbols of an ELF file, and their versions."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from elftools.elf.elffile import ELFFile

from provisioner.elf.reader import reading_elf

_WEAK_BINDING, _WEAK_VERSION, _BASE_VERSION, _HIDDEN = 2, 2, 1, 0x8000
_DATA_KINDS = (1, 6)  # STT_OBJECT, STT_TLS


class Symbol(NamedTuple):
    name: str
    version: str | None = None
    is_data: bool = False


class Symbols:
    """A file whose section headers were stripped seems to have none."""

    def __init__(self, path: Path) -> None:
        # By the library that is asked for them.
        self.needed_versions: dict[str, list[str]] = {}
        self.defined_versions: set[str] = set()
        self._version_names: dict[int, str] = {}
        self._table = self._strings = self._versions = b""
        with reading_elf(path) as file:
            for section in file.iter_sections() if file.elfclass == 64 else ():
                self._take(file, section)

    def _take(self, file: ELFFile, section: Any) -> None:
        kind = section["sh_type"]
        if kind == "SHT_DYNSYM":
            self._table, self._strings = section.data(), file.get_section(section["sh_link"]).data()
        elif kind == "SHT_GNU_versym":
            self._versions = section.data()
        elif kind == "SHT_GNU_verneed":
            for library, versions in section.iter_versions():
                for version in versions:
                    self._version_names[version["vna_other"]] = version.name
                    if not version["vna_flags"] & _WEAK_VERSION:
                        self.needed_versions.setdefault(library.name, []).append(version.name)
        elif kind == "SHT_GNU_verdef":
            for version, names in section.iter_versions():
                self.defined_versions.add(name := next(names).name)
                # Some of NVIDIA's libraries have a version that is named like the library, beside the base.
                if not version["vd_flags"] & _BASE_VERSION:
                    self._version_names[version["vd_ndx"]] = name

    @cached_property
    def imports(self) -> list[Symbol]:
        """Without the weak ones, which may stay undefined."""
        return list(self._symbols(defined=False))

    @cached_property
    def exports(self) -> list[Symbol]:
        """In their default versions."""
        return list(self._symbols(defined=True))

    def _symbols(self, *, defined: bool) -> Iterator[Symbol]:
        # pyelftools takes seconds for the table of libtorch_cpu.so.
        versions = memoryview(self._versions).cast("H")
        for number, (at, info, section) in enumerate(struct.iter_unpack("<IBxH16x", self._table)):
            version = versions[number] if number < len(versions) else 1
            binding = info >> 4
            is_wanted = bool(section) == defined and binding and (defined or binding != _WEAK_BINDING)
            if is_wanted and not version & _HIDDEN:
                name = self._strings[at : self._strings.find(b"\0", at)].decode(errors="replace")
                if name not in self.defined_versions:
                    yield Symbol(name, self._version_names.get(version), info & 15 in _DATA_KINDS)
