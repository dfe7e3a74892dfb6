"""`provision wheel`, from sources to finished wheels. One that fails does not stop the others."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from provisioner.emit.environment import as_variables
from provisioner.errors import ProvisionError, UsageError, explaining_os_errors
from provisioner.extension import progress, workspace
from provisioner.extension.finishing import Finished, finish
from provisioner.extension.interpreter import Interpreter
from provisioner.extension.isolated import BuildEnvironment, BuildFailed, Config
from provisioner.extension.pips import Pip
from provisioner.extension.real_torch import RealTorch, distribution_version
from provisioner.extension.sdists import source_folder
from provisioner.extension.sources import Source
from provisioner.extension.wheels import refuse_stubs
from provisioner.report import Reporter
from provisioner.settings.model import Settings


class Built(NamedTuple):
    source: str
    path: Path
    # None for a project that does not use torch.
    torch: str | None
    requires: str | None
    real_torch: bool


class Failed(NamedTuple):
    source: str
    error: ProvisionError
    log: Path | None


@dataclass(frozen=True)
class Batch:
    settings: Settings
    interpreter: Interpreter
    pip: Pip
    destination: Path
    config: Config
    requirements: Sequence[str]
    # None: the stand-in first, and the real torch if that is not enough.
    stand_in: bool | None
    exact_torch: bool
    reporter: Reporter

    def build(self, sources: Sequence[Source]) -> Iterator[Built | Failed]:
        with workspace.reserved() as root:
            real = RealTorch(self.interpreter, self.pip, root, self.reporter)
            for number, source in enumerate(sources, 1):
                if len(sources) > 1:
                    self.reporter.note(f"Building {source.label} ({number} of {len(sources)})")
                with workspace.emptied(root / "project") as folder:
                    outcome = self._outcome(source, folder, real)
                yield outcome

    def _outcome(self, source: Source, folder: Path, real: RealTorch) -> Built | Failed:
        try:
            with explaining_os_errors():
                environment = self._environment(source, folder)
                try:
                    return self._built(source, environment, folder, real)
                except BuildFailed:
                    log = environment.watch.keep_log(source.label.rstrip("/").rpartition("/")[2])
                    return Failed(source.label, _explained(source, environment.watch, log), log)
        except ProvisionError as error:
            return Failed(source.label, error, None)

    def _environment(self, source: Source, folder: Path) -> BuildEnvironment:
        settings = self.settings
        project = source_folder(source, folder, settings, self.pip, self.reporter)
        # A folder has its own settings. An sdist is unpacked elsewhere, and is given ours.
        is_unpacked = project.is_relative_to(folder)
        if is_unpacked and settings.lock_path.exists():
            shutil.copyfile(settings.lock_path, project / settings.lock_path.name)
        variables = as_variables(settings, from_file=is_unpacked)
        return BuildEnvironment(
            project, folder, self.interpreter, self.pip, variables, self.requirements, self.reporter
        )

    def _built(self, source: Source, environment: BuildEnvironment, folder: Path, real: RealTorch) -> Built:
        config, notes = {**self.config, **source.config}, environment.notes
        why = "--no-stand-in is given" if self.stand_in is False else None
        if not why:
            try:
                wheel = environment.build_wheel(config)
            except BuildFailed:
                lacking = notes.last("lacking")
                if not lacking or self.stand_in or environment.target().runtime != "torch":
                    raise
                why = f"The build failed after asking for {lacking}, which the stand-in for torch lacks"
            else:
                if lacking := notes.all("lacking"):
                    self.reporter.note(
                        f"The build went on without {', '.join(lacking)}, which the stand-in for torch lacks. "
                        "If the wheel misses a feature, try --no-stand-in."
                    )
        if why:
            if environment.target().runtime != "torch":
                raise UsageError(
                    "--no-stand-in builds for pip's torch, and the runtime is cache.", "Drop one."
                )
            site = real.site_for(environment.target(), why)
            notes.add("real_torch", str(site))
            environment.use_real_torch(site)
            wheel = environment.build_wheel(config)
        refuse_stubs(wheel)
        finished, torch = Finished(wheel, None), None
        if notes.last("target"):
            target = environment.target()
            exact = distribution_version(target, self.interpreter.sites) if self.exact_torch else None
            finished = finish(wheel, target, folder, exact, self.reporter)
            torch = f"{target.version}+{target.flavour}"
        path = Path(shutil.move(finished.wheel, self.destination / finished.wheel.name))
        return Built(source.label, path, torch, finished.requirement, real_torch=bool(why))


def _explained(source: Source, watch: progress.Watch, log: Path) -> ProvisionError:
    reason, ending = progress.first_error(watch.lines()), progress.last_words(watch.lines())
    # Our own errors come last, with their next step. setuptools' and Python's need the lines above them.
    if ours := re.search(r"(?ms)^error: (?!command |\[Errno).*", ending):
        ending = ours[0].removeprefix("error: ")
        reason = reason and f"{reason}\n{ending.splitlines()[-1]}" if "did not compile" in ending else reason
    step = f"The full log is {log}"
    if not reason and re.search(r"No module named '(?!torch\b)", ending):
        step = f"Name the package that has this module with --build-requirement. {step}"
    return ProvisionError(f"{source.label} did not build:\n{reason or ending}", step)
