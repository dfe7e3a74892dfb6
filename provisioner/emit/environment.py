"""The variables that builds look for. Never LD_LIBRARY_PATH: binaries carry an rpath."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from provisioner.emit import quoting
from provisioner.emit.flags import BuildFlags
from provisioner.settings.model import OPTIONS, Layer, Settings

_SEARCH_PATHS = ("CMAKE_PREFIX_PATH", "PKG_CONFIG_PATH", "PATH")


def build_variables(flags: BuildFlags, hooks: Path) -> dict[str, str]:
    """For a search path, the value is the folder that goes in front."""
    variables = {
        "CMAKE_PREFIX_PATH": str(hooks),
        "PKG_CONFIG_PATH": str(hooks / "lib/pkgconfig"),
        "LIBTORCH": str(flags.prefix),
        "LIBTORCH_CXX11_ABI": str(int(flags.cxx11_abi)),
        "LIBTORCH_SKIP_DOWNLOAD": "1",
    }
    if home := flags.cuda_home:
        variables |= {"CUDA_HOME": str(home), "CUDAToolkit_ROOT": str(home), "PATH": str(home / "bin")}
        if " " not in str(home):  # CMake would read the rest as arguments, and finds nvcc on the PATH too.
            variables["CUDACXX"] = str(home / "bin/nvcc")
    if ":" in str(hooks):
        raise quoting.cannot_carry("A search path", hooks, "it is split at ':'")
    return variables


def as_variables(settings: Settings, *, from_file: bool = False) -> dict[str, str]:
    """So that a build selects the same prefix. One in another folder does not see our settings file."""
    variables = {}
    for name, option in OPTIONS.items():
        if settings.comes_from(name, Layer.FLAG, Layer.ENVIRONMENT, *[Layer.FILE] * from_file):
            value = getattr(settings, name)
            if name == "torch" and value.startswith("==") and "," not in value:
                value = value[2:].removesuffix(".*")
            words = value if isinstance(value, tuple) else [int(value) if isinstance(value, bool) else value]
            variables[option.variable] = "auto" if value is None else " ".join(map(str, words)) or "latest"
    return variables


def applied(variables: Mapping[str, str]) -> dict[str, str]:
    environment = dict(os.environ)
    for name, value in variables.items():
        rest = environment.get(name) if name in _SEARCH_PATHS else None
        environment[name] = f"{value}:{rest}" if rest else value
    return environment


def shell_script(variables: Mapping[str, str], shell: str) -> str:
    lines = []
    for name, value in variables.items():
        if shell == "fish":
            lines.append(
                f"set -gx {name} {quoting.fish(value)}{f' ${name}' if name in _SEARCH_PATHS else ''};"
            )
        else:
            rest = f'"${{{name}:+:${name}}}"' if name in _SEARCH_PATHS else ""
            lines.append(f"export {name}={quoting.sh(value)}{rest};")
    return "\n".join(lines)
