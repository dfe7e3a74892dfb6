"""What a build asks of the provisioner: in its own process, or in the one that `provision wheel` names."""

from __future__ import annotations

import os
import pickle
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from provisioner import flow
from provisioner.emit.flags import BuildFlags, build_flags
from provisioner.errors import ProvisionError, explaining_os_errors
from provisioner.plan import release_numbers
from provisioner.report import LineReporter
from provisioner.resolve import releases
from provisioner.resolve.known import project_lock
from provisioner.resolve.want import Choice, Want
from provisioner.settings import values
from provisioner.settings.model import DEFAULT, Settings, load_settings
from provisioner.settings.toml import read_toml
from provisioner.store.cache import Cache

SERVICE_PYTHON = "_PROVISION_SERVICE_PYTHON"
reporter = LineReporter(lambda line: print(f"provision: {line}", file=sys.stderr, flush=True))


@dataclass(frozen=True)
class Installed:
    """A torch that pip has installed."""

    site: Path
    version: str
    flavour: str


@dataclass(frozen=True)
class Target:
    """What the extensions of a project are built for."""

    settings: Settings
    version: str
    flavour: str
    choice: Choice | None = None

    @property
    def is_cuda(self) -> bool:
        return self.flavour != "cpu"


def ask(question: str, *arguments: object) -> Any:
    """Call one of the functions below."""
    python = os.environ.get(SERVICE_PYTHON)
    if not python:
        with explaining_os_errors():
            return globals()[question](*arguments)
    environment = {name: value for name, value in os.environ.items() if name != SERVICE_PYTHON}
    command = [python, "-c", f"import sys; del sys.path[0]; import {__name__} as service; service.answer()"]
    request = pickle.dumps((question, arguments))
    reply = subprocess.run(command, input=request, stdout=subprocess.PIPE, env=environment, check=True)
    result, problem = pickle.loads(reply.stdout)
    if problem:
        raise ProvisionError(problem)
    return result


def answer() -> None:
    question, arguments = pickle.load(sys.stdin.buffer)
    reply: tuple[object, str | None]
    try:
        reply = ask(question, *arguments), None
    except ProvisionError as error:
        reply = None, str(error)
    pickle.dump(reply, sys.stdout.buffer)


def runtime() -> str:
    return load_settings().runtime


def static_metadata() -> dict[str, Any]:
    """The [project] keys that setup() must not change, with their values."""
    pyproject = Path("pyproject.toml")
    project = read_toml(pyproject).get("project") if pyproject.is_file() else None
    keys = () if project is None else {"version", "dependencies"}.difference(project.get("dynamic", ()))
    return {key: (project or {}).get(key) for key in keys}


def target(installed: Installed | None, cuda_required: bool, may_request: bool) -> Target:
    settings = load_settings()
    profile = "build" if settings.runtime == "torch" else "full"
    settings = replace(settings, profile=profile, cuda_required=cuda_required)
    if installed and settings.runtime == "torch":
        settings = _following(installed, settings)
    if not may_request:
        return Target(settings, *_nominal_build(settings))

    choice = flow.choose(settings, reporter)
    plan = choice.plan
    why = settings.origin("torch") if settings.origin("torch") != DEFAULT else choice.source
    reporter.note(f"building for torch {plan} (from {why}), to run against {_RUNTIMES[settings.runtime]}")
    if (
        settings.runtime == "torch"
        and not settings.torch
        and not settings.archive
        and not project_lock(settings)
    ):
        reporter.warn(
            f"no version is set and no installed torch can be seen from the build, so {plan.version} "
            f'{plan.flavour} is a guess. Set LIBTORCH_VERSION, or torch = "..." in [tool.provision].'
        )
    return Target(settings, plan.version, plan.flavour, choice)


def flags(target: Target, nvcc: bool) -> BuildFlags:
    outcome = flow.obtain(replace(target.settings, nvcc=nvcc), reporter, target.choice)
    return build_flags(outcome.path, outcome.facts, outcome.cuda_home)


def cmake_prefix_path(target: Target, flags: BuildFlags) -> Path:
    from provisioner.emit.hooks import hook_tree

    return hook_tree(flags, Cache(target.settings.cache_dir), reporter)


def ninja_program() -> str:
    import shutil

    import ninja

    return shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"


_RUNTIMES = {"torch": "pip's torch", "cache": "the cache"}


def _following(installed: Installed, settings: Settings) -> Settings:
    """Fill in from the installed torch whatever the settings and the lock leave open."""
    described = f"the installed torch {installed.version}+{installed.flavour}"
    if settings.archive:
        return settings
    if not re.fullmatch(r"cpu|cu\d{3}", installed.flavour) or release_numbers(installed.version) < (2,):
        reporter.warn(f"{described} is not a cpu or CUDA build of 2.0 or newer, so it is passed over.")
        return settings
    followed = replace(
        settings,
        torch=f"=={installed.version}",
        flavour=installed.flavour if settings.flavour == "auto" else settings.flavour,
        origins={"torch": described, **settings.origins},
    )
    lock = project_lock(settings)
    if values.allows(settings.torch or followed.torch, installed.version) and (
        lock is None or any(map(Want(followed).fits, lock.plans))
    ):
        return followed
    reporter.warn(f"{described} is not the build that the settings or the lock ask for.")
    return settings


def _nominal_build(settings: Settings) -> tuple[str, str]:
    """Good enough for a setup.py that is only asked to list its sources."""
    numbers = release_numbers(settings.torch.lstrip("=>~")) or (2, max(releases.RELEASES))
    version = ".".join(map(str, (*numbers, 0, 0)[:3]))
    return version, releases.usual_index_flavour(version) if settings.flavour == "auto" else settings.flavour
