"""Our own TorchConfig.cmake. Upstream's wants nvcc for pure C++, and takes any toolkit that it finds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

from provisioner.emit import quoting
from provisioner.emit.flags import BuildFlags
from provisioner.resolve import releases
from provisioner.settings.architectures import Architecture, listed


def package_files(flags: BuildFlags) -> dict[str, str]:
    loading = flags.loading_args() if flags.can_run else flags.linker.keep_args(flags.torch_libraries)
    facts = {
        "TORCH_INSTALL_PREFIX": [flags.prefix],
        "TORCH_INCLUDE_DIRS": flags.include_dirs,
        "TORCH_CXX_FLAGS": [f"-D{define}" for define in flags.defines],
        "_torch_defines": flags.defines,
        "_torch_standard": [flags.cxx_standard],
        "_torch_libraries": flags.torch_libraries,
        "_torch_cuda_libraries": flags.cuda_libraries,
        "_torch_link_options": [f"-L{flags.library_dir}", *loading],
        "_torch_rpath_options": flags.linker.rpath_args([str(flags.library_dir)]) if flags.can_run else [],
        "_torch_cuda_home": [flags.cuda_home] if flags.cuda_home else [],
        "_torch_architectures": _architectures(flags) if flags.cuda_home else [],
        "_torch_suffix": [flags.plan.platform.system.library_suffix],
    }
    version = {"PACKAGE_VERSION": [flags.plan.version]}
    return {
        "share/cmake/Torch/TorchConfig.cmake": _settings(facts) + _template("TorchConfig"),
        "share/cmake/Torch/TorchConfigVersion.cmake": _settings(version) + _template("TorchConfigVersion"),
    }


def preload_file(flags: BuildFlags, hooks: Path) -> str:
    """For `cmake -C`, `--toolchain` or include()."""
    entries = {"Torch_DIR": ("PATH", hooks / "share/cmake/Torch")}
    if flags.cuda_home:
        entries["CMAKE_CUDA_COMPILER"] = "FILEPATH", flags.cuda_home / "bin/nvcc"
        entries["CUDAToolkit_ROOT"] = "PATH", flags.cuda_home
    lines = (
        f'set({name} {quoting.cmake(path)} CACHE {kind} "" FORCE)' for name, (kind, path) in entries.items()
    )
    return "\n".join((f"# torch {flags.plan}, from `provision emit cmake`.", *lines))


def _architectures(flags: BuildFlags) -> list[str]:
    """TORCH_CUDA_ARCH_LIST, or else what the flavour supports, as CMake spells them."""
    plan = flags.plan
    supported = releases.architectures(plan.version, plan.flavour, plan.platform)
    wanted = listed() or [Architecture(10 * major + minor) for major, minor in supported]
    return [f"{number}{suffix}{'' if ptx else '-real'}" for number, suffix, ptx in wanted]


def _settings(values: Mapping[str, Iterable[object]]) -> str:
    return "".join(f"set({' '.join((name, *map(quoting.cmake, items)))})\n" for name, items in values.items())


def _template(name: str) -> str:
    return Path(__file__).with_name(f"{name}.cmake.in").read_text(encoding="utf-8")
