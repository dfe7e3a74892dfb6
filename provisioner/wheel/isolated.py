"""Build a project's wheel with its own backend, in a fresh environment that has our stand-in for torch."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import build
from packaging.utils import canonicalize_name
from pyproject_hooks import BuildBackendWarning

from provisioner.about import VERSION
from provisioner.errors import ProvisionError
from provisioner.extension import build_files, progress
from provisioner.extension.backend import SITE, without_torch
from provisioner.extension.context import PREFIX, Context
from provisioner.extension.notes import Notes
from provisioner.extension.target import Target
from provisioner.report import Reporter
from provisioner.toolchain.caching import for_caches
from provisioner.wheel.failure import BuildFailed
from provisioner.wheel.interpreter import Interpreter
from provisioner.wheel.pips import Pip

# They are for the project's authors. Once, since changing the filters for a while is not safe in threads.
warnings.filterwarnings("ignore", category=BuildBackendWarning)

Config = Mapping[str, str | Sequence[str]]

_RUNNER = """import sys
sys.path = [folder for folder in sys.path if folder]
from provisioner.extension.inside.runner import main
main()"""
_ENTRY_POINTS = "[setuptools.finalize_distribution_options]\nprovisioner = provisioner.entry_point:attach\n"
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
        self,
        source: Path,
        workspace: Path,
        interpreter: Interpreter,
        pip: Pip,
        variables: Mapping[str, str],
        requirements: Sequence[str],
        reporter: Reporter,
        torch_origin: str | None,
    ) -> None:
        self._source, self._workspace, self._pip, self._reporter = source, workspace, pip, reporter
        self._chosen = list(requirements)
        self._installed: set[str] = set()
        self._heard: set[str] = set()
        self.notes = Notes(workspace)
        self.watch = progress.Watch(workspace / "build.log", self._show_progress, self._hear)
        root = workspace / "environment"
        self._python, self._site = root / "bin/python", interpreter.make_environment(root)
        self._supply_hook()
        # Backends are told to build here, where there is nothing from another run.
        self._build = workspace / "build"
        base = str(self._build).replace("%", "%%")
        (workspace / "build.cfg").write_bytes(
            os.fsencode(
                f"[build]\nbuild_base = {base}\nbuild_lib = {base}/lib\n[egg_info]\negg_base = {base}\n"
            )
        )
        self._context = Context(
            unmodified=True,
            service_python=sys.executable,
            target_sites=interpreter.sites,
            workspace=str(workspace),
            torch_origin=torch_origin,
        )
        self._variables = {
            **_compiler_cache(workspace if source.is_relative_to(workspace) else source),
            **for_caches(os.environ),
            **variables,
            "PATH": os.pathsep.join((str(root / "bin"), os.environ.get("PATH", os.defpath))),
            "VIRTUAL_ENV": str(root),  # CMake looks there first for Python.
            "DIST_EXTRA_CONFIG": str(workspace / "build.cfg"),
            "SKBUILD_BUILD_DIR": str(self._build / "cmake").replace("{", "{{").replace("}", "}}"),
            "PYTHONUNBUFFERED": "1",
        }
        self._variables.pop("NINJA_STATUS", None)

    def target(self) -> Target:
        """The torch that the build is for. It is chosen now, unless the build has done that."""
        if not self.notes.last("target") and self._run(self._prepared([])):
            raise BuildFailed(self.watch, [])
        return Target(**self.notes.last("target"))

    def use_real_torch(self, site: Path) -> None:
        """Behind the build's own packages, as that environment has others beside torch."""
        (self._site / "provision.pth").write_text(f"import sys; sys.path.append({str(site)!a})\n")
        self._context = self._context._replace(real_torch=str(site), target=vars(self.target()))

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
        shutil.rmtree(self._build, ignore_errors=True)
        self._build.mkdir()
        try:
            builder = build.ProjectBuilder(self._source, str(self._python), self._run_hook)
            if not self._installed:
                self._reporter.note("Installing the build requirements")
            lacks_cmake = build_files.runs_cmake(self._source) and not shutil.which("cmake")
            self._install({*builder.build_system_requires, *_TAKEN_FOR_GRANTED, *["cmake"] * lacks_cmake})
            self._install(builder.get_requires_for_build("wheel", config))
            return Path(builder.build("wheel", self._workspace / "wheel", config))
        except build.BuildBackendException as error:
            if isinstance(error.exception, OSError):
                raise error.exception from None
            if not isinstance(error.exception, subprocess.CalledProcessError):
                raise ProvisionError(
                    f"Its backend cannot be used: {error}", "Add what it needs with --build-requirement."
                ) from None
            raise BuildFailed(self.watch, self.notes.last("ending") or []) from None
        except (build.BuildException, build.BuildSystemTableValidationError) as error:
            raise ProvisionError(
                f"{self._source.name} cannot be built: {error}", "Correct its pyproject.toml."
            ) from None

    def _install(self, requirements: Iterable[str]) -> None:
        """The user's word on a package replaces the project's."""
        taken = set(map(_name_of, self._chosen))
        wanted = {
            *(each for each in without_torch(requirements) if _name_of(each) not in taken),
            *self._chosen,
        }
        if not wanted <= self._installed:
            self._pip.install(self._python, sorted(wanted))
            self._installed |= wanted

    def _run_hook(
        self, cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
    ) -> None:
        self.notes.add("ending", [])
        cmd = [cmd[0], "-c", _RUNNER, *cmd[1:]]
        # Elsewhere the stand-in prepares, when setup.py imports it.
        if self._context.real_torch or build_files.cmake_uses_torch(self._source):
            cmd = self._prepared(cmd)
        if status := self._run(cmd, extra_environ):
            raise subprocess.CalledProcessError(status, cmd)

    def _prepared(self, command: Sequence[str]) -> list[str]:
        code = "import sys; from provisioner.extension.foreign import main; sys.exit(main(sys.argv[1:]))"
        return [str(self._python), "-I", "-c", code, *command]

    def _run(self, command: Sequence[str], more: Mapping[str, str] | None = None) -> int:
        status = self.watch.run(
            command, self._variables | self._context.variables | dict(more or {}), self._source
        )
        self._relay_notes()
        return status

    def _hear(self, line: str) -> None:
        if line.startswith(PREFIX):
            self._relay(line.removeprefix(PREFIX))
        else:
            self._reporter.detail(line)

    def _show_progress(self, line: str) -> None:
        self._relay_notes()
        self._reporter.note(line)

    def _relay_notes(self) -> None:
        for message in self.notes.all("message"):
            self._relay(message)

    def _relay(self, message: str) -> None:
        """Once, though setup.py runs several times."""
        if message not in self._heard:
            self._heard.add(message)
            warning = message.removeprefix("warning: ")
            (self._reporter.note if warning == message else self._reporter.warn)(warning)

    def _supply_hook(self) -> None:
        """Our package alone: its dependencies may be for another Python, so `service` stays in ours."""
        (self._site / "provisioner").symlink_to(Path(__file__).parents[1])
        metadata = self._site / f"libtorch_provisioner_hook-{VERSION}.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: libtorch-provisioner-hook\nVersion: {VERSION}\n"
        )
        (metadata / "entry_points.txt").write_text(_ENTRY_POINTS)
        # In front, in case a build requirement drags the real torch in.
        (self._site / "provision.pth").write_text(f"import sys; sys.path.insert(0, {str(SITE)!a})\n")


def _compiler_cache(base: Path) -> dict[str, str]:
    """Defaults, which the user's own variables replace."""
    variables = {} if "$" in str(base) else {"CCACHE_BASEDIR": str(base)}  # ccache would expand it.
    launchers = [f"CMAKE_{language}_COMPILER_LAUNCHER" for language in ("C", "CXX", "CUDA")]
    has_own = any(name in os.environ for name in launchers) or any(
        re.search(r"(cache|distcc|icecc) ", os.environ.get(name, "")) for name in ("CC", "CXX")
    )
    if shutil.which("ccache") and not has_own:
        variables |= dict.fromkeys(launchers, "ccache")
    return variables


def _name_of(requirement: str) -> str:
    return canonicalize_name(re.split(r"[^\w.-]", requirement.strip())[0])
