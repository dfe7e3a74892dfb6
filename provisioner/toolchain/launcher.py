"""A script that stands in front of nvcc, so that whatever runs it, we see its arguments first."""

from __future__ import annotations

import json
import os
import shlex
import sys
from pathlib import Path

from provisioner.extension.notes import Notes
from provisioner.model.architecture import Architecture
from provisioner.toolchain import caching, gencode
from provisioner.toolchain.arguments import Arguments


def write_script(script: Path, command: list[str]) -> None:
    """No two are alike, so a compiler cache that a project puts in front of one never hits."""
    script.parent.mkdir(parents=True, exist_ok=True)
    script.unlink(missing_ok=True)
    script.write_bytes(os.fsencode(f'#!/bin/sh\n# {os.urandom(8).hex()}\nexec {shlex.join(command)} "$@"\n'))
    script.chmod(0o755)


def in_front(**task: object) -> list[str]:
    """The command that runs the nvcc which follows it. `task` has the keywords of `main`."""
    code = f"import sys; sys.path.append(sys.argv.pop(1)); from {__name__} import start; start()"
    return [sys.executable, "-I", "-S", "-c", code, str(Path(__file__).parents[2]), json.dumps(task)]


def start() -> None:
    main(sys.argv[2], sys.argv[3:], **json.loads(sys.argv[1]))


def main(
    nvcc: str,
    args: list[str],
    *,
    launcher: list[str],
    wanted: list[tuple[int, str, bool]] | None = None,
    gpu: str | None = None,
    workspace: str | None = None,
) -> None:
    arguments, message = Arguments.parse(args), gencode.advice(args, gpu) if gpu else ""
    is_for_gpus = (
        arguments.makes_objects or arguments.links or arguments.only("lib", "fatbin", *gencode.CHOOSING)
    )
    if wanted and is_for_gpus and not arguments.is_for_one_gpu:
        args, message = gencode.replace(args, [Architecture(*each) for each in wanted])
    # Not on stderr, which ccache would store and CMake would parse. CMake's own trials are not the project's.
    if message and workspace and "/CMakeFiles/" not in os.getcwd():
        Notes(Path(workspace)).add("message", message)
    caching.run_nvcc(launcher, nvcc, args)
