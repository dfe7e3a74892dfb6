"""What a build asks of the provisioner: in its own process, or in the one that `provision wheel` names.

Questions and answers are JSON either way.
"""

from __future__ import annotations

import json
import subprocess
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from provisioner import flow
from provisioner.errors import ProvisionError, explaining_os_errors
from provisioner.extension import context
from provisioner.extension.context import reporter
from provisioner.extension.target import Target, choose_target, installed_in
from provisioner.model.plan import Plan
from provisioner.resolve.query import Choice
from provisioner.settings.model import load_settings
from provisioner.settings.toml import read_toml


def ask(question: Callable[..., object], *arguments: object) -> Any:
    """Call a function that needs our dependencies, such as those below."""
    request = json.dumps([question.__module__, question.__name__, *arguments])
    if python := context.current().service_python:
        code = f"import sys; del sys.path[0]; from {__name__} import answer; print(answer(input()))"
        reply = subprocess.run(
            [python, "-c", code], input=request, stdout=subprocess.PIPE, text=True, check=True
        ).stdout
    else:
        reply = answer(request)
    result, problem = json.loads(reply)
    if problem:
        raise ProvisionError(*problem)
    return result


def answer(request: str) -> str:
    module, name, *arguments = json.loads(request)
    try:
        with explaining_os_errors():
            return json.dumps([getattr(import_module(module), name)(*arguments), None], default=str)
    except ProvisionError as error:
        return json.dumps([None, [error.cause, error.next_step]])


def runtime() -> str:
    return load_settings().runtime


def static_metadata() -> dict[str, Any]:
    """The [project] keys that setup() must not change, with their values."""
    pyproject = Path("pyproject.toml")
    project = read_toml(pyproject).get("project") if pyproject.is_file() else None
    keys = () if project is None else {"version", "dependencies"}.difference(project.get("dynamic", ()))
    return {key: (project or {}).get(key) for key in keys}


def target(sites: list[str], cuda_required: bool, may_request: bool) -> dict[str, Any]:
    return vars(choose_target(installed_in(sites), cuda_required, may_request))


def trees(target: dict[str, Any], nvcc: bool) -> list[Path | None]:
    flags = _obtain(Target(**target), nvcc).flags
    return [flags.prefix, flags.cuda_home]


def compiler_home(target: dict[str, Any], nvcc: str | None) -> Path | None:
    """That of our gcc, if the settings ask for it or the host's cannot serve."""
    outcome, settings = _obtain(Target(**target), False), replace(Target(**target).settings, nvcc=False)
    return flow.with_fit_compiler(settings, outcome, Path(nvcc) if nvcc else None, reporter).flags.gcc_home


def ninja_program() -> str:
    import shutil

    import ninja

    return shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"


def _obtain(target: Target, nvcc: bool) -> flow.Outcome:
    choice = Choice(Plan.from_json(target.plan), "the build") if target.plan else None
    return flow.obtain(replace(target.settings, nvcc=nvcc), reporter, choice)
