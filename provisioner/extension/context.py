"""What the processes of one build tell each other, as JSON in one variable: their Pythons may differ."""

from __future__ import annotations

import json
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from provisioner.about import CONTEXT_VARIABLE
from provisioner.extension.notes import Notes
from provisioner.report import LineReporter

PREFIX = "provision: "
reporter = LineReporter(lambda line: print(f"{PREFIX}{line}", file=sys.stderr, flush=True))


class Context(NamedTuple):
    # The project was written for torch's own helper.
    unmodified: bool = False
    # Making an sdist must make no request.
    making_sdist: bool = False
    # From `provision wheel`: the Python that has our dependencies, and where the one that it builds for has its own.
    service_python: str | None = None
    target_sites: list[str] | None = None
    # For a Python that setup.py starts, perhaps in another folder: its parent's target and stage.
    target: dict[str, Any] | None = None
    only_describing: bool | None = None
    # From `provision wheel`: a folder that lasts as long as the build, and where the real torch is, if used.
    workspace: str | None = None
    real_torch: str | None = None
    # A parent has set the variables that other build tools look for.
    prepared: bool = False
    cuda_home: str | None = None
    nvcc_launcher: list[str] | None = None
    # Where `provision wheel` got its version from.
    torch_origin: str | None = None

    @property
    def variables(self) -> dict[str, str]:
        return {CONTEXT_VARIABLE: json.dumps(self._asdict())}


def current() -> Context:
    return Context(**json.loads(os.environ.get(CONTEXT_VARIABLE, "{}")))


def leave_note(kind: str, value: object) -> None:
    if workspace := current().workspace:
        Notes(Path(workspace)).add(kind, value)


@cache
def say_once(message: str) -> None:
    if message:
        reporter.note(message)


def update(**changes: Any) -> None:
    os.environ.update(current()._replace(**changes).variables)
