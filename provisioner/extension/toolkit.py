"""The CUDA toolkit as a project's own build tools see it."""

from __future__ import annotations

import os
from functools import cache
from pathlib import Path

from provisioner.errors import ProvisionError
from provisioner.extension import architectures, context, process
from provisioner.extension.nvcc import Nvcc, users_nvcc
from provisioner.model.architecture import spelled
from provisioner.settings.architectures import VARIABLE
from provisioner.toolchain import compilers
from provisioner.toolchain.launcher import in_front, write_script


@cache
def for_headers() -> Nvcc | None:
    """For a build with no kernel of its own. Only one that was written for torch's helper counts on a toolkit."""
    if not context.current().unmodified:
        return None if process.target().nvcc else users_nvcc(process.target().flavour)[0]
    try:
        return process.nvcc()
    except ProvisionError as error:
        context.reporter.warn(f"the build goes on without nvcc. {error.cause}")
        return None


def expose(nvcc: Nvcc) -> Path:
    """Set the variables by which it is found, and that say what to compile for. Gives CUDA_HOME."""
    arch, now = process.target().arch, context.current()
    home, wanted = nvcc.home, None
    if arch or now.real_torch:  # With no list and no GPU, torch's helper fails.
        wanted = architectures.wanted(process.flags().plan, nvcc, arch)
        os.environ[VARIABLE] = spelled(wanted, ";")
        if arch:
            os.environ["CUDAARCHS"] = ";".join(each.for_cmake for each in wanted)
    if now.workspace:
        # The script runs the launcher, since only there can a compiler cache be made sound.
        launcher = [] if "PYTORCH_NVCC" in os.environ else compilers.nvcc_launcher()
        gpu = None if arch else architectures.only_gpu()
        command = in_front(launcher=launcher, wanted=arch and wanted, gpu=gpu, workspace=now.workspace)
        home = _with_wrapped_nvcc(nvcc, Path(now.workspace), command)
        context.update(nvcc_launcher=launcher)
        os.environ["CMAKE_CUDA_COMPILER_LAUNCHER"] = ""
    put_first(home)
    return home


def put_first(home: Path) -> None:
    """On the PATH too, since some projects run a bare `nvcc`."""
    os.environ["CUDA_HOME"] = str(home)
    os.environ["PATH"] = os.pathsep.join((str(home / "bin"), os.environ.get("PATH", os.defpath)))


def _with_wrapped_nvcc(nvcc: Nvcc, workspace: Path, command: list[str]) -> Path:
    """Links to the toolkit, but for nvcc itself: whatever runs it, we see its arguments first."""
    home = workspace / "cuda"
    if nvcc.home == home:
        return home
    (home / "bin").mkdir(parents=True, exist_ok=True)
    for entry in (*nvcc.home.glob("*"), *nvcc.home.glob("bin/*")):
        link = home / entry.relative_to(nvcc.home)
        # A toolkit in /usr shares its bin/ with every other program, which must not move up the PATH.
        is_shared = entry.parent.name == "bin" and str(entry.parent) in os.get_exec_path()
        if not os.path.lexists(link) and not is_shared:
            link.symlink_to(entry)
    write_script(home / "bin/nvcc", [*command, str(nvcc.program)])
    return home
