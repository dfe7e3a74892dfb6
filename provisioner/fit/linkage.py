"""What a wheel's binaries ask of the loader, and would not get."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from provisioner import libraries
from provisioner.elf.loader import Process
from provisioner.elf.reader import read_elf
from provisioner.elf.symbols import Symbol, Symbols
from provisioner.errors import IntegrityError
from provisioner.fit.facts import C_FUNCTIONS, CLASSES, Binary

# Python and the driver are there when it loads. A library of the system is judged by its versions.
_ELSEWHERE = re.compile(r"_?Py|cu[A-Z]|nvml[A-Z]")
_SYSTEMS_VERSION = re.compile(r"GLIBC|CXXABI|GCC_|G?OMP_")
_NVIDIAS = re.compile(r"(__)?(cuda|cublas|cudnn|cufft|curand|cusolver|cusparse|nccl|nvrtc)[A-Z]")
_NOT_PYTHONS = re.compile(r"_ZNK?(2at|3c10)\d|aoti_torch_")


class Linkage(NamedTuple):
    # Each is a sentence about one binary. A gap is certain; a doubt is about what another package may bring.
    gaps: list[str]
    doubts: list[str]
    unchecked: list[str]


class Libraries:
    """Those that are there once torch is imported. With no `folders` of torch's and NVIDIA's, the host's alone."""

    def __init__(self, folders: Sequence[Path], python: str) -> None:
        self._torchs = {path.name: path for folder in folders for path in folder.glob("*.so*")}
        try:  # Its rpath counts: conda's Python brings a libstdc++ of its own.
            self._host = Process(Path(python), os.environ.get("LD_LIBRARY_PATH", ""))
        except IntegrityError:  # A script, such as pyenv's.
            self._host = Process(Path(sys.executable), os.environ.get("LD_LIBRARY_PATH", ""))
        self._find, self._symbols = cache(self._search), cache(Symbols)
        self._needs = cache(lambda path: read_elf(path).needed)
        self._exports = cache(lambda path: {symbol.name for symbol in Symbols(path).exports})

    def link(self, binaries: Mapping[str, Binary]) -> Linkage:
        linkage, is_at_hand = Linkage([], [], []), "libtorch_cpu.so" in self._torchs
        own = {name for each in binaries.values() for name in (each.path.name, each.elf.soname)}
        defined = {symbol.name for each in binaries.values() for symbol in each.symbols.exports}
        if not is_at_hand:
            linkage.unchecked.append(
                "Its symbols were not checked, as this torch's libraries are not on this machine."
            )
        for name, binary in binaries.items():
            needs = [need for need in binary.elf.needed if need not in own and not libraries.is_driver(need)]
            # A prefix has no libtorch_python, and its symbols cannot be told from libtorch's by their names.
            lacks_python = "libtorch_python.so" in needs and not self._find("libtorch_python.so")
            for need in needs:
                if found := self._find(need):
                    linkage.gaps.extend(self._lacking_versions(name, binary, need, found))
                elif not libraries.comes_with_torch(need):
                    linkage.doubts.append(f"{name} needs {need}, which is not on this machine")
                elif is_at_hand and need != "libtorch_python.so":
                    linkage.gaps.append(f"{name} needs {need}, which this torch lacks")
            if not is_at_hand:
                continue
            wanted = [
                each for each in binary.symbols.imports if each.name not in defined and _is_ours_to_find(each)
            ]
            for symbol in self._undefined(wanted, needs):
                if lacks_python and not _NOT_PYTHONS.match(symbol):
                    linkage.unchecked[:] = [
                        "Its symbols of libtorch_python were not checked: no prefix has that."
                    ]
                elif any(pattern.match(symbol) for pattern in (CLASSES, C_FUNCTIONS, _NVIDIAS)):
                    linkage.gaps.append(f"{name} needs {symbol}, which this torch does not define")
                else:
                    linkage.doubts.append(f"{name} needs {symbol}, which nothing that it links defines")
        return linkage

    def _search(self, name: str) -> Path | None:
        if name in self._torchs or libraries.comes_with_torch(
            name
        ):  # A system's copy is not the one that torch pins.
            return self._torchs.get(name)
        return next((path for path, _, _ in self._host.search(self._host.root, name)), None)

    def _lacking_versions(self, name: str, binary: Binary, need: str, found: Path) -> list[str]:
        wanted = binary.symbols.needed_versions.get(need, [])
        # The loader lets a library that has no versions at all pass.
        has = self._symbols(found).defined_versions if wanted else set()
        return [f"{name} needs {each}, which {found} lacks" for each in wanted if has and each not in has]

    def _undefined(self, wanted: list[Symbol], needs: list[str]) -> list[str]:
        """pybind11 modules may leave torch's symbols open and link nothing, so its libraries always count."""
        lacking = {symbol.name for symbol in wanted}
        names = [*needs, "libc.so.6", "libtorch_cpu.so", "libtorch_python.so"]
        for name in names:  # The list grows as it is walked.
            if lacking and (path := self._find(name)):
                lacking -= self._exports(path)
                names += [need for need in self._needs(path) if need not in names]
        return sorted(lacking)


def _is_ours_to_find(symbol: Symbol) -> bool:
    return not _ELSEWHERE.match(symbol.name) and not _SYSTEMS_VERSION.match(symbol.version or "")
