"""The host's compilers and flags, as the usual variables name them."""

from __future__ import annotations

import os
import shlex
import shutil
from typing import NamedTuple

from provisioner.errors import ProvisionError, UsageError

_LAUNCHERS = ("ccache", "sccache", "distcc", "icecc", "buildcache")


class Compiler(NamedTuple):
    launcher: list[str]
    command: list[str]


def words_of(*variables: str) -> list[str]:
    words = []
    for variable in variables:
        try:
            words += shlex.split(os.environ.get(variable, ""))
        except ValueError as error:
            raise UsageError(
                f"{variable} cannot be split into words: {error}.", "Correct its quotes."
            ) from None
    return words


def compiler(variable: str) -> Compiler:
    """For "CC" or "CXX". A launcher stands in front, as in CXX="ccache g++", or in CMake's variable."""
    default, language = ("cc", "C") if variable == "CC" else ("c++", "CXX")
    words = words_of(variable) or [default]
    split = int(len(words) > 1 and os.path.basename(words[0]) in _LAUNCHERS)
    if not shutil.which(words[split]):
        raise ProvisionError(
            f"There is no compiler named {words[split]}.",
            f"Install g++, correct {variable}, or take ours with PROVISION_GCC=1.",
        )
    return Compiler(words[:split] or words_of(f"CMAKE_{language}_COMPILER_LAUNCHER"), words[split:])


def nvcc_launcher() -> list[str]:
    shared = [word for word in compiler("CXX").launcher if os.path.basename(word) in ("ccache", "sccache")]
    return words_of("CMAKE_CUDA_COMPILER_LAUNCHER") or shared


def nvcc_host_compiler() -> str:
    if named := words_of("NVCC_CCBIN") or words_of("CUDAHOSTCXX"):
        return named[0]
    # Torch's helper gives nvcc CC, so people set that alone to pick an older gcc.
    return compiler("CC" if words_of("CC") and not words_of("CXX") else "CXX").command[0]
