"""Prepare for build tools that are not ours: CMake, and the real torch's helper.

`provision wheel` runs a project's backend through `main`.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sysconfig
from functools import cache
from pathlib import Path

from provisioner.emit.flags import build_flags
from provisioner.extension import build_files, context, process, service, toolkit
from provisioner.store.cache import Cache
from provisioner.store.facts import read_facts
from provisioner.toolchain import compilers
from provisioner.toolchain.launcher import write_script


def prepare() -> None:
    """Once for a build: the processes that this one starts inherit the variables."""
    target, now = process.target(), context.current()
    context.update(target=vars(target))
    context.leave_note("target", vars(target))
    if now.prepared or process.is_only_describing():
        return
    project, flags = Path(target.folder), process.flags()
    context.leave_note("site_folders", flags.site_folders)
    if target.flavour.is_cuda:
        os.environ.setdefault("FORCE_CUDA", "1")  # How many projects are told to build without a GPU.
        needs_nvcc = process.has_cuda_sources()
        context.leave_note("has_kernels", needs_nvcc)
        if needs_nvcc or now.real_torch or build_files.looks_for_nvcc(project):
            cuda_home(required=needs_nvcc)
    if now.real_torch:
        _for_torchs_helper()
    elif build_files.runs_cmake(project):
        _for_cmake()
    context.update(prepared=True)


def cuda_home(*, required: bool = True) -> Path | None:
    if not context.current().cuda_home and (nvcc := process.nvcc() if required else toolkit.for_headers()):
        home = toolkit.expose(nvcc)
        context.update(cuda_home=str(home))
        os.environ["CUDAToolkit_ROOT"] = os.environ["CUDA_PATH"] = str(home)  # noqa: SIM112
        _put_behind("LIBRARY_PATH", home / "lib64/stubs")  # For -lcuda on a host with no driver.
        if " " in str(home):  # CMake would read the rest as arguments, and finds nvcc on the PATH too.
            os.environ.pop("CUDACXX", None)
        else:
            os.environ["CUDACXX"] = str(home / "bin/nvcc")
        if compilers.words_of("CC", "CXX", "NVCC_CCBIN"):
            os.environ.setdefault("CUDAHOSTCXX", compilers.nvcc_host_compiler())
    found = context.current().cuda_home
    return Path(found) if found else None


@cache
def cmake_hooks() -> Path:
    """The tree that has our TorchConfig.cmake, which turns CUDA on if the build has a toolkit."""
    arguments = str(process.flags().prefix), context.current().cuda_home
    return Path(service.ask(write_hooks, *arguments))


def write_hooks(prefix: str, cuda_home: str | None) -> Path:
    from provisioner.emit.hooks import hook_tree

    facts = read_facts(Path(prefix))
    assert facts
    flags = build_flags(Path(prefix), facts, Path(cuda_home) if cuda_home else None)
    return hook_tree(flags, Cache(Path(prefix).parents[2]), context.reporter)


def _for_cmake() -> None:
    _search_first(cmake_hooks())
    os.environ["LIBTORCH"] = str(process.flags().prefix)
    if process.flags().plan.platform.system.is_gnu and not process.flags().can_run:
        # A project may name torch's libraries itself, and --as-needed would drop an empty stub.
        os.environ["LDFLAGS"] = f"-Wl,--no-as-needed {os.environ.get('LDFLAGS', '')}".rstrip()


def _for_torchs_helper() -> None:
    """It knows nothing of CMake's launchers, and takes CXX for one program."""
    now = context.current()
    assert now.workspace and now.real_torch
    _search_first(Path(now.real_torch, "torch/share/cmake"))
    # Torch's headers include those of NVIDIA's libraries, which a user's own toolkit may lack.
    _put_behind("CPLUS_INCLUDE_PATH", process.flags().prefix / "include")
    launcher, command = compilers.compiler("CXX")
    if launcher:
        program = Path(shutil.which(command[0]) or command[0])
        wrapper = Path(now.workspace, "launched", program.name)
        write_script(wrapper, [*launcher, str(program), *command[1:]])
        os.environ.setdefault("CUDAHOSTCXX", str(program))
        os.environ["CXX"] = str(wrapper)
        os.environ.pop("CMAKE_CXX_COMPILER_LAUNCHER", None)
        os.environ["TORCH_NO_COMPILER_WRAPPER"] = "1"  # It would put a second cache in front.


def _put_behind(variable: str, folder: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, (os.environ.get(variable), str(folder))))


def _search_first(folder: Path) -> None:
    """The build's own packages too: pybind11 and others bring their CMake files."""
    folders = (str(folder), sysconfig.get_path("platlib"), os.environ.get("CMAKE_PREFIX_PATH"))
    os.environ["CMAKE_PREFIX_PATH"] = os.pathsep.join(filter(None, folders))


def main(command: list[str]) -> int:
    with process.ending_setup_on_error():
        if not command:  # Only the choice is wanted.
            context.leave_note("target", vars(process.target()))
            return 0
        prepare()
    return subprocess.run(command).returncode  # As a child, so that our hold on the cache's trees lasts.
