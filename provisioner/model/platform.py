"""The systems and processors that libtorch is built for. Code asks a row, and never tests its name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Processor(NamedTuple):
    name: str
    elf_name: str
    elf_number: int


class System(NamedTuple):
    name: str
    library_suffix: str
    # Its libraries are ELF files, which rest on glibc, libstdc++ and libgomp.
    is_gnu: bool
    has_cuda: bool
    uname: str


@dataclass(frozen=True)
class Platform:
    name: str
    system: System
    processor: Processor
    wheel_tag: str
    conda_folder: str

    @classmethod
    def parse(cls, name: str) -> Platform:
        if name not in PLATFORMS:
            raise ValueError(f"{name!r} is not a platform")
        return PLATFORMS[name]

    @property
    def markers(self) -> dict[str, str]:
        """For the markers of requirements, whichever machine runs us."""
        uname = self.system.uname
        machine = self.name.partition("-")[2]
        return {
            "os_name": "posix",
            "sys_platform": uname.lower(),
            "platform_system": uname,
            "platform_machine": machine,
        }

    def __str__(self) -> str:
        return self.name


LINUX = System("linux", ".so", is_gnu=True, has_cuda=True, uname="Linux")
MACOS = System("macos", ".dylib", is_gnu=False, has_cuda=False, uname="Darwin")
SYSTEMS = {"linux": LINUX, "darwin": MACOS}  # by sys.platform
X86_64, AARCH64 = Processor("x86_64", "EM_X86_64", 62), Processor("aarch64", "EM_AARCH64", 183)
PLATFORMS = {
    platform.name: platform
    for platform in (
        Platform("linux-x86_64", LINUX, X86_64, r"(many)?linux.*_x86_64", "linux-64"),
        Platform("linux-aarch64", LINUX, AARCH64, r"(many)?linux.*_aarch64", "linux-aarch64"),
        Platform("macos-arm64", MACOS, AARCH64, r"macosx_.*_(arm64|universal2)", "osx-arm64"),
        Platform("macos-x86_64", MACOS, X86_64, r"macosx_.*_(x86_64|universal2)", "osx-64"),
    )
}
