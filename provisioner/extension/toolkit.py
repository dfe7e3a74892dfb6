"""The CUDA toolkit as a project's own build tools see it."""

from __future__ import annotations

import hashlib
import json
import os
import shlex
import sys
from functools import cache
from pathlib import Path

from provisioner.errors import ProvisionError
from provisioner.extension import architectures, compilers, context, gencode, process
from provisioner.extension.nvcc import Nvcc, users_nvcc
from provisioner.settings.architectures import VARIABLE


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
    home, listed = nvcc.home, ""
    if arch or now.real_torch:  # With no list and no GPU, torch's helper fails.
        wanted = architectures.wanted(process.flags().plan, nvcc, arch)
        listed = os.environ[VARIABLE] = gencode.spelled(wanted, ";")
        if arch:
            names = (f"{number}{suffix}{'' if ptx else '-real'}" for number, suffix, ptx in wanted)
            os.environ["CUDAARCHS"] = ";".join(names)
    # Without ninja, torch's helper has no way to be told of a launcher, so the wrapper runs that too.
    launcher = compilers.nvcc_launcher() if now.real_torch and "PYTORCH_NVCC" not in os.environ else []
    gpu = None if arch else architectures.only_gpu()
    if now.workspace and (arch or gpu or launcher):
        task = {"workspace": now.workspace, "arch": arch and listed, "gpu": gpu, "launcher": launcher}
        home = _with_wrapped_nvcc(nvcc, Path(now.workspace), json.dumps(task))
        if launcher:
            os.environ.pop("CMAKE_CUDA_COMPILER_LAUNCHER", None)
    put_first(home)
    return home


def put_first(home: Path) -> None:
    """On the PATH too, since some projects run a bare `nvcc`."""
    os.environ["CUDA_HOME"] = str(home)
    os.environ["PATH"] = os.pathsep.join((str(home / "bin"), os.environ.get("PATH", os.defpath)))


def write_wrapper(script: Path, command: list[str], program: Path) -> None:
    """ccache knows a compiler by its size and date, so the date stands for all that the script does."""
    text = os.fsencode(f'#!/bin/sh\n# {program.stat().st_mtime_ns}\nexec {shlex.join(command)} "$@"\n')
    script.parent.mkdir(parents=True, exist_ok=True)
    script.unlink(missing_ok=True)
    script.write_bytes(text)
    script.chmod(0o755)
    date = int(hashlib.sha256(text).hexdigest(), 16) % (1 << 30)
    os.utime(script, (date, date))


def _with_wrapped_nvcc(nvcc: Nvcc, workspace: Path, task: str) -> Path:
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
    launcher = [sys.executable, "-I", "-m", "provisioner.extension.launcher", task]
    write_wrapper(home / "bin/nvcc", [*launcher, str(nvcc.program)], nvcc.program)
    return home
