"""Stands in front of nvcc where a project runs it without us: `WORKSPACE replace|advise LIST NVCC ARGS...`."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from provisioner.extension import gencode
from provisioner.extension.notes import Notes
from provisioner.settings.architectures import parse_list

# These write a file for a single architecture, which the project then loads by its own means.
_FOR_ONE = {"-ptx", "--ptx", "-cubin", "--cubin", "-optix-ir", "--optix-ir"}


def main(workspace: str, task: str, architectures: str, nvcc: str, *given: str) -> None:
    args, message = list(given), ""
    if task == "advise":
        message = gencode.advice(args, architectures)
    elif _FOR_ONE.isdisjoint(args) and (gencode.split(args).choosing or _compiles(args)):
        args, message = gencode.replace(args, parse_list(architectures))
    # Not on stderr, which ccache would store and CMake would parse. CMake's own trials are not the project's.
    if message and "/CMakeFiles/" not in os.getcwd():
        Notes(Path(workspace)).add("message", message)
    os.execv(nvcc, [nvcc, *args])


def _compiles(args: list[str]) -> bool:
    return any(arg.endswith(".cu") or arg in ("-c", "-dc", "-dlink", "--device-link") for arg in args)


if __name__ == "__main__":
    main(*sys.argv[1:])
