"""What a wheel says and shows about itself. Its name is read first, then its metadata, and then its binaries."""

from __future__ import annotations

import re
import shutil
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.tags import Tag
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from provisioner import limits
from provisioner.archive.sdist import DAMAGE
from provisioner.elf.fatbin import Image, device_code
from provisioner.elf.reader import Elf, dynamic_strings, read_elf, uses_cxx11_abi
from provisioner.elf.symbols import Symbols
from provisioner.errors import IntegrityError, ProvisionError, UsageError
from provisioner.report import human_size
from provisioner.sources.builds import parse_requirements

# Any name that has one of torch's classes in it, also as an argument.
CLASSES = re.compile(r"_Z.*?(?<![a-z_])(2at|3c10|4c10d|6caffe2|5torch(?!6stable|10headeronly))\d|THP[A-Z]")
C_FUNCTIONS = re.compile(r"(aoti_)?torch_")


class Label(NamedTuple):
    """The part of a version after its plus, in which publishers name a build of torch in several ways."""

    torch: tuple[int, int] | None
    cuda: tuple[int, ...]  # Its major, and perhaps its minor.
    hardware: str | None  # Where that is not CUDA.
    cxx11_abi: bool | None

    @classmethod
    def parse(cls, text: str) -> Label:
        torch = re.search(r"(?:torch|(?<![a-z])pt)\.?([12])\.?(\d+)", text)
        cuda = re.search(r"cu(?:da)?\.?(1\d)(?:\.?(\d))?", text)
        hardware, abi = re.search("cpu|rocm|xpu", text), re.search(r"cxx11\.?abi\.?(true|false)", text)
        return cls(
            (int(torch[1]), int(torch[2])) if torch else None,
            tuple(int(number) for number in cuda.groups() if number) if cuda else (),
            hardware[0] if hardware else None,
            abi[1] == "true" if abi else None,
        )


class Binary(NamedTuple):
    path: Path
    elf: Elf
    symbols: Symbols
    code: set[Image]
    uses_classes: bool
    uses_c_functions: bool
    cxx11_abi: bool | None

    @classmethod
    def at(cls, path: Path, elf: Elf) -> Binary:
        symbols = Symbols(path)
        imports = [symbol.name for symbol in symbols.imports]
        uses = (any(map(pattern.match, imports)) for pattern in (CLASSES, C_FUNCTIONS))
        return cls(
            path,
            elf,
            symbols,
            device_code(path),
            next(uses),
            next(uses),
            uses_cxx11_abi(dynamic_strings(path)),
        )


@dataclass(frozen=True)
class WheelFacts:
    """What has not been read yet is None."""

    version: Version
    tags: frozenset[Tag] | None = None
    requires: tuple[Requirement, ...] | None = None
    requires_python: str | None = None
    binaries: Mapping[str, Binary] | None = None

    @classmethod
    def named(cls, filename: str) -> WheelFacts:
        try:
            _, version, _, tags = parse_wheel_filename(filename)
        except (InvalidWheelFilename, InvalidVersion):
            raise UsageError(
                f"{filename} is not named as a wheel is.", "Give it its own name back."
            ) from None
        return cls(version, tags)

    @property
    def label(self) -> Label:
        return Label.parse(self.version.local or "")

    def with_metadata(self, metadata: bytes) -> WheelFacts:
        fields = parse_email(metadata)[0]
        requires = parse_requirements(fields.get("requires_dist", ()))
        return replace(self, requires=requires, requires_python=fields.get("requires_python"))

    def with_files(self, files: Iterable[tuple[str, Path]]) -> WheelFacts:
        """Of these ELF files, those that the loader can load. Others are a GPU's code, or objects."""
        found = ((name, path, read_elf(path)) for name, path in files)
        return replace(
            self, binaries={name: Binary.at(path, elf) for name, path, elf in found if elf.strings[1]}
        )

    def with_contents(self, wheel: Path, scratch: Path) -> WheelFacts:
        """Its ELF files are unpacked into `scratch`, under names of our own."""
        try:
            with zipfile.ZipFile(wheel) as archive:
                members = archive.infolist()
                metadata = [
                    each for each in members if re.fullmatch(r"[^/]+\.dist-info/METADATA", each.filename)
                ]
                if (
                    len(metadata) != 1
                    or metadata[0].file_size > limits.METADATA_BYTES
                    or len(members) > limits.MEMBERS
                ):
                    raise ValueError("it has no metadata, or is past our limits")
                files: dict[str, Path] = {}
                for member in members:
                    with archive.open(member) as file:
                        if file.read(4) == b"\x7fELF":
                            files[member.filename] = _unpack(archive, member, scratch / str(len(files)))
                return self.with_metadata(archive.read(metadata[0])).with_files(files.items())
        except (*DAMAGE, ValueError, IntegrityError) as error:
            reason = str(getattr(error, "cause", error)).rstrip(".")
            raise IntegrityError(
                f"The wheel is damaged: {reason}.", "Get it again from where it came."
            ) from None


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo, folder: Path) -> Path:
    folder.mkdir(parents=True)
    if member.file_size > shutil.disk_usage(folder).free:
        raise ProvisionError(
            f"{member.filename} needs {human_size(member.file_size)} in {folder.parent}.",
            "Free some space, or set TMPDIR to another folder.",
        )
    copy = folder / re.sub(r"[^\w.+-]|^\.", "_", member.filename.rpartition("/")[2])[-200:]
    with archive.open(member) as source, open(copy, "xb") as target:
        shutil.copyfileobj(source, target)
    return copy
