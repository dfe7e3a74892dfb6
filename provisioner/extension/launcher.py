"""Stands in front of nvcc where a project runs it without us: `JSON NVCC ARGUMENT...`."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from provisioner.extension import gencode
from provisioner.extension.notes import Notes
from provisioner.settings.architectures import parse_list

# These write a file for a single architecture, which the project then loads by its own means.
_FOR_ONE = {"-ptx", "--ptx", "-cubin", "--cubin", "-optix-ir", "--optix-ir"}


def main(
    nvcc: str, args: list[str], *, workspace: str, arch: str | None, gpu: str | None, launcher: list[str]
) -> None:
    message = gencode.advice(args, gpu) if gpu else ""
    if arch and _FOR_ONE.isdisjoint(args) and (gencode.split(args).choosing or _compiles(args)):
        args, message = gencode.replace(args, parse_list(arch))
    # Not on stderr, which ccache would store and CMake would parse. CMake's own trials are not the project's.
    if message and "/CMakeFiles/" not in os.getcwd():
        Notes(Path(workspace)).add("message", message)
    command = [*(launcher if "-c" in args else ()), nvcc, *args]
    os.execvp(command[0], command)


def _compiles(args: list[str]) -> bool:
    return any(arg.endswith(".cu") or arg in ("-c", "-dc", "-dlink", "--device-link") for arg in args)


if __name__ == "__main__":
    main(sys.argv[2], sys.argv[3:], **json.loads(sys.argv[1]))
