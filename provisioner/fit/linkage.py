"""What a wheel's binaries ask of the loader, and would not get."""

from __future__ import annotations

import os
import posixpath
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from provisioner import libraries
from provisioner.elf.loader import Process
from provisioner.elf.reader import read_elf
from provisioner.elf.symbols import Symbol, Symbols
from provisioner.errors import IntegrityError
from provisioner.fit.facts import C_FUNCTIONS, CLASSES, Binary, WheelFacts

# Python and the driver are there when it loads. A library of the system is judged by its versions.
_ELSEWHERE = re.compile(r"_?Py|cu[A-Z]|nvml[A-Z]")
_SYSTEMS_VERSION = re.compile(r"GLIBC|CXXABI|GCC_|G?OMP_")
_NVIDIAS = re.compile(r"(__)?(cuda|cublas|cudnn|cufft|curand|cusolver|cusparse|nccl|nvrtc)[A-Z]")
_NOT_PYTHONS = re.compile(r"_ZNK?(2at|3c10)\d|aoti_torch_")
# What `import torch` loads, with all that these need. A prefix has the second alone.
_IMPORTED = ("libtorch_python.so", "libtorch.so", "libtorch_global_deps.so")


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

    def link(self, wheel: WheelFacts) -> Linkage:
        linkage, is_at_hand = Linkage([], [], []), "libtorch_cpu.so" in self._torchs
        binaries = wheel.binaries or {}
        own = {
            alias: name
            for name, each in binaries.items()
            for alias in (posixpath.basename(name), each.elf.soname)
            # The loader looks for a file's name. By its soname, torch's own copy has come first.
            if alias and (name.endswith(alias) or not libraries.comes_with_torch(alias))
        }
        if not is_at_hand:
            linkage.unchecked.append(
                "Its symbols were not checked, as this torch's libraries are not on this machine."
            )
        for name, binary in binaries.items():
            searched = {
                folder
                for each in _with_loaders(name, binaries, own)
                for folder in _rpath_of(each, binaries[each])
            }
            for need in binary.elf.needed:
                unreachable = f"{name} needs {need}, and has no rpath that leads to it"
                if need in own:
                    is_loaded_by_hand = need.partition(".")[0] in wheel.named_in_python
                    if posixpath.dirname(own[need]) not in searched and not is_loaded_by_hand:
                        linkage.doubts.append(unreachable)
                elif libraries.is_driver(need):
                    continue
                elif found := self._find(need):
                    linkage.gaps.extend(self._lacking_versions(name, binary, need, found))
                    if need in self._torchs and not self._is_in_reach(found, searched):
                        linkage.doubts.append(unreachable)
                elif not libraries.comes_with_torch(need):
                    linkage.doubts.append(f"{name} needs {need}, which is not on this machine")
                elif is_at_hand and need != "libtorch_python.so":
                    linkage.gaps.append(f"{name} needs {need}, which this torch lacks")
            if is_at_hand:
                self._bind(name, binary, {alias: binaries[name] for alias, name in own.items()}, linkage)
        return linkage

    def _bind(self, name: str, binary: Binary, own: Mapping[str, Binary], linkage: Linkage) -> None:
        lacking = {each.name for each in binary.symbols.imports if _is_ours_to_find(each)}
        # A prefix has no libtorch_python, and its symbols cannot be told from libtorch's by their names.
        lacks_python = "libtorch_python.so" in binary.elf.needed and not self._find("libtorch_python.so")
        # Of all that torch loads, only what libtorch_global_deps needs serves a binary that does not link it.
        scope = [*binary.elf.needed, "libc.so.6", "libtorch_global_deps.so", *["libtorch.so"] * lacks_python]
        lacking = self._undefined(lacking, scope, own)
        nowhere = self._undefined(lacking, [*_IMPORTED, *own], own)
        for symbol in sorted(lacking):
            if symbol in nowhere and lacks_python and not _NOT_PYTHONS.match(symbol):
                linkage.unchecked[:] = [
                    "Its symbols of libtorch_python were not checked: no prefix has that."
                ]
            elif symbol in nowhere and any(each.match(symbol) for each in (CLASSES, C_FUNCTIONS, _NVIDIAS)):
                linkage.gaps.append(f"{name} needs {symbol}, which this torch does not define")
            else:
                linkage.doubts.append(f"{name} needs {symbol}, which nothing that it links defines")

    def _is_in_reach(self, library: Path, searched: set[str]) -> bool:
        """Torch has loaded it by then, or an rpath leads to where pip puts it."""
        is_imported = any(path == library for path in self._closure(_IMPORTED, {}))
        return is_imported or any(library.parent.match(folder) for folder in searched if "/" in folder)

    def _search(self, name: str) -> Path | None:
        # A system's copy is not the one that torch pins.
        if name in self._torchs or libraries.comes_with_torch(name):
            return self._torchs.get(name)
        return next((path for path, _, _ in self._host.search(self._host.root, name)), None)

    def _lacking_versions(self, name: str, binary: Binary, need: str, found: Path) -> list[str]:
        wanted = binary.symbols.needed_versions.get(need, [])
        # The loader lets a library that has no versions at all pass.
        has = self._symbols(found).defined_versions if wanted else set()
        return [f"{name} needs {each}, which {found} lacks" for each in wanted if has and each not in has]

    def _undefined(self, symbols: set[str], needs: Iterable[str], own: Mapping[str, Binary]) -> set[str]:
        for path in self._closure(needs, own):
            if not symbols:
                break
            symbols = symbols - self._exports(path)
        return symbols

    def _closure(self, needs: Iterable[str], own: Mapping[str, Binary]) -> Iterator[Path]:
        names = list(needs)
        for name in names:  # The list grows as it is walked.
            if path := own[name].path if name in own else self._find(name):
                yield path
                names += [need for need in self._needs(path) if need not in names]


def _with_loaders(name: str, binaries: Mapping[str, Binary], own: Mapping[str, str]) -> list[str]:
    """A binary, and those that need it. Their DT_RPATH serves it too, unless it has a DT_RUNPATH."""
    names = [name]
    for each in names if binaries[name].elf.runpath is None else ():  # The list grows as it is walked.
        users = (other for other, binary in binaries.items() if each in map(own.get, binary.elf.needed))
        names += [other for other in users if other not in names]
    return [each for each in names if each == name or binaries[each].elf.runpath is None]


def _rpath_of(name: str, binary: Binary) -> Iterator[str]:
    """The folders of its rpath, from the top of site-packages."""
    for entry in binary.elf.runpath or binary.elf.rpath:
        if relative := re.fullmatch(r"\$(?:ORIGIN|\{ORIGIN\})(/.*)?", entry):
            yield posixpath.normpath(f"/{posixpath.dirname(name)}{relative[1] or ''}").lstrip("/")


def is_torchs_to_define(symbol: Symbol) -> bool:
    return any(pattern.match(symbol.name) for pattern in (CLASSES, C_FUNCTIONS))


def _is_ours_to_find(symbol: Symbol) -> bool:
    return not _ELSEWHERE.match(symbol.name) and not _SYSTEMS_VERSION.match(symbol.version or "")
