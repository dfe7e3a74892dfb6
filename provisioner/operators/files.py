"""What the files are that a user names beside a program."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from provisioner.archive.pt2 import ModelPackage, is_zip
from provisioner.archive.torchscript import Script, read_script
from provisioner.elf.reader import is_elf


class Named(NamedTuple):
    binaries: list[Path]
    packages: list[ModelPackage]
    scripts: list[Script]
    data: list[Path]


def sort_files(files: list[Path], scratch: Path) -> Named:
    named = Named([], [], [], [])
    for path in dict.fromkeys(files):
        if is_elf(path):
            named.binaries.append(path)
        elif is_zip(path) and (script := read_script(path)):
            named.scripts.append(script)
        elif is_zip(path) and (package := ModelPackage(path, scratch)).libraries:
            named.packages.append(package)
        else:
            named.data.append(path)
    return named
