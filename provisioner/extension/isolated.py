"""Build a project's wheel with its own backend, in a fresh environment that has our stand-in for torch."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import build

from provisioner.about import VERSION
from provisioner.errors import ProvisionError, UsageError
from provisioner.extension.backend import SITE, without_torch
from provisioner.extension.context import Context
from provisioner.extension.wheels import refuse_stubs
from provisioner.report import Reporter
from provisioner.settings.model import Settings

_ENTRY_POINTS = "[setuptools.finalize_distribution_options]\nprovisioner = provisioner.entry_point:attach\n"
# Projects that need torch are built without isolation, and so forget to declare what comes with it.
_TAKEN_FOR_GRANTED = ("setuptools", "wheel", "packaging", "numpy", "ninja", "psutil")


class BuildEnvironment:
    def __init__(
        self, python: str, scratch: Path, variables: Mapping[str, str], pip_settings: Mapping[str, str]
    ) -> None:
        self._pip_settings = pip_settings
        interpreter, sites = _inspect(python)
        root = scratch / "environment"
        self.python = root / "bin/python"
        _run(
            [interpreter, "-m", "venv", "--without-pip", str(root)],
            f"{python} cannot make a virtual environment.",
        )
        self._supply_hook(next(root.glob("lib/*/site-packages")))
        # A fresh build/lib, so that nothing from a build for another flavour gets into the wheel.
        (scratch / "build.cfg").write_text(
            f"[build]\nbuild_lib = {str(scratch / 'lib').replace('%', '%%')}\n"
        )
        self._variables = {
            **variables,
            "PATH": os.pathsep.join((str(root / "bin"), os.environ.get("PATH", os.defpath))),
            "DIST_EXTRA_CONFIG": str(scratch / "build.cfg"),
            **Context(
                unmodified=True, service_python=sys.executable, target_sites=sites.split(os.pathsep)
            ).variables,
        }

    def build_wheel(self, source: Path, output: Path, reporter: Reporter) -> Path:
        try:
            builder = build.ProjectBuilder(source, str(self.python), self._run_hook)
            reporter.note("Installing the build requirements")
            self._install({*builder.build_system_requires, *_TAKEN_FOR_GRANTED})
            self._install(builder.get_requires_for_build("wheel"))
            wheel = Path(builder.build("wheel", output))
        except build.BuildBackendException:
            raise ProvisionError(
                f"{source.name} did not build.", "The reason is in the output above."
            ) from None
        except build.BuildException as error:
            raise ProvisionError(
                f"{source.name} cannot be built: {error}", "Correct its pyproject.toml."
            ) from None
        refuse_stubs(wheel)
        return wheel

    def _install(self, requirements: Iterable[str]) -> None:
        if wanted := without_torch(requirements):
            pip = [sys.executable, "-m", "pip", "--python", str(self.python), "--disable-pip-version-check"]
            _run(
                [*pip, "install", "--", *wanted],
                f"pip could not install {', '.join(wanted)}.",
                self._pip_settings,
            )

    def _run_hook(
        self, cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
    ) -> None:
        environment = {**os.environ, **self._variables, **(extra_environ or {})}
        subprocess.run(cmd, cwd=cwd, env=environment, stdout=sys.stderr, check=True)

    @staticmethod
    def _supply_hook(site: Path) -> None:
        """Our package alone: its dependencies may be for another Python, so `service` stays in ours."""
        (site / "provisioner").symlink_to(Path(__file__).parents[1])
        metadata = site / f"libtorch_provisioner_hook-{VERSION}.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: libtorch-provisioner-hook\nVersion: {VERSION}\n"
        )
        (metadata / "entry_points.txt").write_text(_ENTRY_POINTS)
        # In front, in case a build requirement drags the real torch in.
        (site / "provision.pth").write_text(f"import sys; sys.path.insert(0, {str(SITE)!a})\n")


def pip_settings(settings: Settings, *, verbose: bool) -> dict[str, str]:
    """The sources that we were given serve pip too. Variables keep credentials off its command line."""
    variables = {
        "PIP_QUIET": None if verbose else "1",
        "PIP_NO_INDEX": "1" if settings.offline else None,
        "PIP_INDEX_URL": settings.index_url,
        "PIP_FIND_LINKS": settings.find_links
        and " ".join((*settings.find_links, os.environ.get("PIP_FIND_LINKS", ""))),
    }
    return {name: value for name, value in variables.items() if value}


def _inspect(python: str) -> tuple[str, str]:
    """The interpreter that --python names, and its sys.path."""
    named = os.path.expanduser(python)
    interpreter = shutil.which(os.path.join(named, "bin/python") if os.path.isdir(named) else named)
    code = "import os, sys; assert sys.version_info >= (3, 10); print(os.pathsep.join(sys.path[1:]))"
    step = "Name an interpreter or its environment."
    if not interpreter:
        raise UsageError(f"--python {python} names no program.", step)
    result = subprocess.run([interpreter, "-c", code], capture_output=True, text=True)
    if result.returncode:
        raise UsageError(f"--python {python} is not Python 3.10 or newer.", step)
    return interpreter, result.stdout.strip()


def _run(command: list[str], failure: str, variables: Mapping[str, str] | None = None) -> None:
    if subprocess.run(command, stdout=sys.stderr, env={**os.environ, **(variables or {})}).returncode:
        raise ProvisionError(failure, "The reason is in the output above.")
