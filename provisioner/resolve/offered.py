"""Refuse, before any download, what is not offered for a platform."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from provisioner.errors import UsageError
from provisioner.model.platform import Platform
from provisioner.settings.model import Settings
from provisioner.system import host

_INSTEAD = {
    "--nvcc": "Install NVIDIA's CUDA toolkit, and pass --no-nvcc.",
    "--gcc": "Compile with Visual Studio's cl, or with clang-cl, and pass --no-gcc.",
    "--ops": "Leave it out there.",
    "The lean profile": "Pass --profile full.",
    "The build profile": "Pass --profile full.",
    "Building extensions": "Use torch's own torch.utils.cpp_extension there, or WSL 2.",
    "A cut of a CUDA build": "Name a cpu archive, or leave out --flavour cpu.",
    "MinGW's C++": "Its C++ ABI is not that of libtorch. Take cl or clang-cl. A C program can link with MinGW.",
    "This format": "Use cflags, ldflags, env, cmake, cargo or json.",
}


def require(feature: str, platform: Platform) -> None:
    if feature in platform.system.lacks:
        raise UsageError(f"{feature} is not offered for {platform}.", _INSTEAD[feature])


def require_settings(settings: Settings, platform: Platform) -> None:
    asked = {
        f"The {settings.profile} profile": True,
        "--nvcc": settings.nvcc,
        "--gcc": settings.gcc,
        "--ops": settings.ops and settings.profile != "build",
    }
    for feature in filter(asked.get, asked):
        require(feature, platform)
    if not can_unpack(platform):
        raise UsageError(
            f"A prefix for {platform} has symbolic links, so it cannot be made on this host.",
            "Make it on Linux. `provision lock` and `provision cache mirror` work from here.",
        )


def require_compiler(platform: Platform) -> None:
    """As far as the environment names it. Cargo sets TARGET."""
    named = f"{os.environ.get('CXX', '')} {os.environ.get('TARGET', '')}"
    if re.search(r"(?i)mingw|-windows-gnu|(?<!clan)[gc]\+\+\.exe", named):
        require("MinGW's C++", platform)


def can_unpack(platform: Platform) -> bool:
    return host.HAS_SYMLINKS or not platform.system.is_gnu


def within_offer(settings: Settings, platform: Platform) -> Settings:
    """For one of several platforms, where the settings may be meant for the others."""
    lacks = platform.system.lacks
    return replace(
        settings,
        profile="full" if f"The {settings.profile} profile" in lacks else settings.profile,
        nvcc=settings.nvcc and "--nvcc" not in lacks,
        gcc=None if "--gcc" in lacks else settings.gcc,
    )


def require_elf_host(file: Path) -> None:
    """What a Linux program loads depends on the libraries of the machine."""
    if not host.HAS_SYMLINKS:
        raise UsageError(
            f"{file} is not a Windows program or DLL.", "Name one of those. A Linux program needs Linux."
        )
