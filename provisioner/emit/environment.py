"""The variables that builds look for. Never LD_LIBRARY_PATH: binaries carry an rpath."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from provisioner import libraries
from provisioner.emit import quoting
from provisioner.emit.flags import BuildFlags
from provisioner.settings.model import OPTIONS, Layer, Settings

# Ours goes in front of what these hold, with this between.
_LISTS = dict.fromkeys(
    ("CMAKE_PREFIX_PATH", "PKG_CONFIG_PATH", "PATH", "LIBRARY_PATH", "LD_RUN_PATH"), ":"
) | {"LDFLAGS": " "}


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
        variables["LIBRARY_PATH"] = str(home / "lib64/stubs")  # For -lcuda, as in NVIDIA's own images.
    if flags.gcc_home:
        paths = filter(None, (str(flags.gcc_home / "bin"), variables.get("PATH")))
        variables |= compiler_variables(flags.gcc_home) | {"PATH": ":".join(paths)}
    if ":" in str(hooks):
        raise quoting.cannot_carry("A search path", hooks, "it is split at ':'")
    return variables


def compiler_variables(gcc_home: Path) -> dict[str, str]:
    """Builds split these into words, so an awkward path is left to the PATH."""
    folder = f"{gcc_home}/bin/" if re.fullmatch(r"[\w./+-]+", str(gcc_home)) else ""
    variables = {"PATH": str(gcc_home / "bin"), "CUDAHOSTCXX": f"{folder}g++"}
    for name, program in (("CC", "gcc"), ("CXX", "g++")):
        launcher = re.match(r"\s*(\S*(ccache|distcc|icecc|buildcache) )?", os.environ.get(name, ""))
        variables[name] = f"{(launcher and launcher[1]) or ''}{folder}{program}"
    return variables


def rpath_variables(flags: BuildFlags, site: Path | None) -> dict[str, str]:
    """Torch's own builder gives a module no rpath, and `import torch` does not load all that it may link.

    `site` has pip's torch of the same build. The linker reads LD_RUN_PATH only where it is given no
    rpath, and many a Python gives it one; setuptools reads LDFLAGS.
    """
    if site:
        inside = [
            *flags.site_folders.values(),
            *(f"nvidia/{name}/lib" for name in libraries.NOT_TORCHS if flags.plan.flavour.major < 13),
        ]
        folders = [str(site / folder) for folder in sorted(set(inside))]
    else:
        folders = [str(flags.library_dir)] if flags.can_run else []
    if not folders:
        return {}
    variables = {"LD_RUN_PATH": ":".join(folders)}
    if all(
        re.fullmatch(r"[\w./+@-]+", folder) for folder in folders
    ):  # Not every build reads quotes in LDFLAGS.
        variables["LDFLAGS"] = f"-Wl,-rpath,{variables['LD_RUN_PATH']}"
    return variables


def as_variables(settings: Settings, *, from_file: bool = False) -> dict[str, str]:
    """So that a build selects the same prefix. One in another folder does not see our settings file."""
    variables = {}
    for name, option in OPTIONS.items():
        if settings.comes_from(name, Layer.FLAG, Layer.ENVIRONMENT, *[Layer.FILE] * from_file):
            value = getattr(settings, name)
            if name == "torch" and value.startswith("==") and "," not in value:
                value = value[2:].removesuffix(".*")
            value = "installed" if name == "torch" and settings.installed else value
            words = value if isinstance(value, tuple) else [int(value) if isinstance(value, bool) else value]
            empty = {"torch": "latest", "groups": ","}.get(
                name, ""
            )  # An empty variable would count as unset.
            variables[option.variable] = "auto" if value is None else " ".join(map(str, words)) or empty
    return variables


def applied(variables: Mapping[str, str]) -> dict[str, str]:
    environment = dict(os.environ)
    for name, value in variables.items():
        rest = environment.get(name) if name in _LISTS else None
        environment[name] = f"{value}{_LISTS[name]}{rest}" if rest else value
    return environment


def shell_script(variables: Mapping[str, str], shell: str) -> str:
    lines = []
    for name, value in variables.items():
        if shell == "fish":
            # fish joins a list with colons if its name ends in PATH, and else with spaces.
            lines.append(f"set -gx {name} {quoting.fish(value)}{f' ${name}' if name in _LISTS else ''};")
        else:
            rest = f'"${{{name}:+{_LISTS[name]}${name}}}"' if name in _LISTS else ""
            lines.append(f"export {name}={quoting.sh(value)}{rest};")
    return "\n".join(lines)
