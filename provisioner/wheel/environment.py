"""Install what a project's build requires, and call its backend."""

from __future__ import annotations

import re
import shutil
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import build
from packaging.utils import canonicalize_name
from pyproject_hooks import BuildBackendWarning

from provisioner.errors import ProvisionError
from provisioner.extension import project
from provisioner.extension.inside.backend import without_torch
from provisioner.report import Reporter
from provisioner.wheel.failure import BuildFailed
from provisioner.wheel.pips import Pip
from provisioner.wheel.supervisor import Supervisor

# They are for the project's authors. Once, since changing the filters for a while is not safe in threads.
warnings.filterwarnings("ignore", category=BuildBackendWarning)

Config = Mapping[str, str | Sequence[str]]

# Projects that need torch are built without isolation, and so forget to declare what comes with it.
_TAKEN_FOR_GRANTED = ("setuptools", "wheel", "packaging", "numpy", "ninja", "psutil")
# Others are added when a build fails for want of them. No name is guessed: it could be a stranger's package.
_REMEDIES = {
    "setuptools<81": r"No module named 'pkg_resources'",
    "pybind11": r"No module named '?pybind11|configuration file provided by \"pybind11\"|Findpybind11\.cmake",
    "cython": r"(?i)(No module named|requires?|install)\W+cython",
}


class BuildEnvironment:
    def __init__(
        self, supervisor: Supervisor, pip: Pip, requirements: Sequence[str], reporter: Reporter
    ) -> None:
        self._supervisor, self._pip, self._reporter = supervisor, pip, reporter
        self._chosen = list(requirements)
        self._installed: set[str] = set()

    def build_wheel(self, config: Config) -> Path:
        while True:
            try:
                return self._attempt(config)
            except BuildFailed as failure:
                taken = set(map(_name_of, self._chosen))
                remedies = [
                    remedy
                    for remedy, symptom in _REMEDIES.items()
                    if _name_of(remedy) not in taken and re.search(symptom, failure.reason)
                ]
                if not remedies:
                    raise
                self._reporter.note(
                    f"The build needs {', '.join(remedies)} and does not say so. Trying again"
                )
                self._chosen += remedies

    def _attempt(self, config: Config) -> Path:
        supervisor, source = self._supervisor, self._supervisor.source
        shutil.rmtree(supervisor.build_folder, ignore_errors=True)
        supervisor.build_folder.mkdir()
        try:
            builder = build.ProjectBuilder(source, str(supervisor.python), supervisor.run)
            if not self._installed:
                self._reporter.note("Installing the build requirements")
            lacks_cmake = project.runs_cmake(source) and not shutil.which("cmake")
            self._install({*builder.build_system_requires, *_TAKEN_FOR_GRANTED, *["cmake"] * lacks_cmake})
            self._install(builder.get_requires_for_build("wheel", config))
            return Path(builder.build("wheel", supervisor.workspace / "wheel", config))
        except build.BuildBackendException as error:
            if isinstance(error.exception, (OSError, ProvisionError)):
                raise error.exception from None
            raise ProvisionError(
                f"Its backend cannot be used: {error}", "Add what it needs with --build-requirement."
            ) from None
        except (build.BuildException, build.BuildSystemTableValidationError) as error:
            raise ProvisionError(
                f"{source.name} cannot be built: {error}", "Correct its pyproject.toml."
            ) from None

    def _install(self, requirements: Iterable[str]) -> None:
        """The user's word on a package replaces the project's."""
        taken = set(map(_name_of, self._chosen))
        wanted = {
            *(each for each in without_torch(requirements) if _name_of(each) not in taken),
            *self._chosen,
        }
        if not wanted <= self._installed:
            self._pip.install(self._supervisor.python, sorted(wanted))
            self._installed |= wanted


def _name_of(requirement: str) -> str:
    return canonicalize_name(re.split(r"[^\w.-]", requirement.strip())[0])
