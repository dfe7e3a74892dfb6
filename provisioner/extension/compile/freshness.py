"""Remove the outputs whose inputs have changed in a way that ninja cannot see.

ninja asks only whether an input is newer. A file from an archive or a backup is older, and a variable has no time.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from provisioner.model.plan import short_hash
from provisioner.toolchain import arguments, compilers

_VARIABLES = ("CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH", "LIBRARY_PATH", "LD_RUN_PATH", *arguments.VARIABLES)


class Step(NamedTuple):
    command: list[str]
    output: str
    inputs: list[str]
    depfile: str | None = None
    is_nvcc: bool = False
    # What else decides the output, and ninja does not track.
    programs: Sequence[str] = ()
    libraries: Sequence[str] = ()
    gpus: Sequence[int] = ()


@contextmanager
def tracking(steps: Sequence[Step], ninja: list[str], record: Path) -> Iterator[None]:
    known: dict[str, str] = {}
    with suppress(OSError, ValueError):
        known = json.loads(record.read_bytes())
    started = time.time_ns()
    for output, state in _states(steps, ninja, started).items():
        if state != known.pop(output, ""):
            Path(output).unlink(missing_ok=True)
    try:
        yield
    finally:
        record.write_text(json.dumps(known | _states(steps, ninja, started)), encoding="utf-8")


def link_inputs(command: list[str]) -> list[str]:
    """Each file that the command names, and each that one of its -l names could mean."""
    words = [word for arg in command for word in re.split("[,=@]", arg)]
    joined = "\0".join(["", *command, *words])
    said = subprocess.run(
        [*compilers.compiler("CXX").command, "-print-search-dirs"], capture_output=True
    ).stdout
    usual = os.fsdecode(said).partition("libraries: =")[2].strip().split(":")
    folders = dict.fromkeys([*re.findall("\0-L\0?([^\0]+)", joined), *usual, "/usr/local/lib"])
    names = [
        name[1:] if name[0] == ":" else f"lib{name}{suffix}"
        for name in dict.fromkeys(re.findall("\0-l\0?([^\0]+)", joined))
        for suffix in (".so", ".a", ".dylib")
    ]
    files = (*command, *words, *(os.path.join(folder, name) for folder in folders for name in names))
    return list(filter(os.path.isfile, dict.fromkeys(files)))


def _states(steps: Sequence[Step], ninja: list[str], started: int) -> dict[str, str | None]:
    """None for a step with an input that has changed since the build `started`."""
    listing = os.fsdecode(subprocess.run([*ninja, "-t", "deps"], capture_output=True).stdout)
    headers = {
        output: re.findall(r"    (.*)\n", block)
        for output, block in re.findall(r"(?m)^(\S.*): #deps .*\n((?:    .*\n)*)", listing)
    }
    outputs, status_of, states = {step.output for step in steps}, cache(_status), {}
    for step in steps:
        programs = filter(None, map(shutil.which, step.programs))
        files = {*programs, *step.inputs, *step.libraries, *headers.get(os.path.normpath(step.output), ())}
        statuses = [status_of(file) for file in sorted(files - outputs)]
        state = short_hash([statuses, step.gpus, [os.environ.get(name) for name in _VARIABLES]])
        states[step.output] = state if all(status[0] <= started for status in statuses) else None
    return states


def _status(file: str) -> tuple[int, ...]:
    try:
        status = os.stat(file)
    except OSError:
        return (0,)
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size
