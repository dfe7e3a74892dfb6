"""`provision wheel`, from a source to its finished wheel."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from provisioner.errors import ProvisionError, UsageError, explaining_os_errors
from provisioner.report import Reporter
from provisioner.settings.model import Settings
from provisioner.system.processes import contained, unwinding_on_signals
from provisioner.system.turns import turn_at
from provisioner.wheel import workspace
from provisioner.wheel.destination import deliver
from provisioner.wheel.environment import BuildEnvironment, Config
from provisioner.wheel.failure import BuildFailed
from provisioner.wheel.finishing import finish
from provisioner.wheel.interpreter import Interpreter
from provisioner.wheel.leftovers import hidden_in
from provisioner.wheel.pips import Pip
from provisioner.wheel.real_torch import RealTorch, distribution_version
from provisioner.wheel.sdists import source_folder
from provisioner.wheel.sources import Source
from provisioner.wheel.supervisor import Supervisor


class Built(NamedTuple):
    source: str
    path: Path
    # None for a project that does not use torch.
    torch: str | None
    requires: str | None
    real_torch: bool
    architectures: list[str]


class Failed(NamedTuple):
    source: str
    error: ProvisionError
    log: Path | None


@dataclass(frozen=True)
class Driver:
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
        """One that fails does not stop the others."""
        locks: list[int] = []
        cache = self.settings.cache_dir
        with (
            unwinding_on_signals(),
            workspace.explaining_lack_of_space(cache),
            workspace.reserved(locks) as root,
        ):
            real = RealTorch(self.interpreter, self.pip, root, self.reporter)
            for number, source in enumerate(sources, 1):
                if len(sources) > 1:
                    self.reporter.note(f"Building {source.label} ({number} of {len(sources)})")
                with workspace.emptied(root / "project") as folder:
                    try:
                        with explaining_os_errors(), workspace.explaining_lack_of_space(cache):
                            outcome: Built | Failed = self._make(source, folder, real, locks)
                    except ProvisionError as error:
                        outcome = _failed(source, error)
                yield outcome

    def _make(self, source: Source, folder: Path, real: RealTorch, locks: list[int]) -> Built:
        settings, reporter = self.settings, self.reporter
        with contained(locks):
            project = source_folder(source, folder, settings, self.pip, reporter)
        if project.is_relative_to(folder) and settings.lock_path.exists():
            shutil.copyfile(settings.lock_path, project / settings.lock_path.name)

        with ExitStack() as stack:
            turn = stack.enter_context(turn_at(project, reporter))
            stack.enter_context(hidden_in(project))
            stack.enter_context(contained([*locks, *turn]))
            supervisor = stack.enter_context(
                Supervisor(project, folder, self.interpreter, settings, reporter)
            )
            environment = BuildEnvironment(supervisor, self.pip, self.requirements, reporter)

            wheel = self._run_backend(environment, supervisor, {**self.config, **source.config}, real)

            chosen = supervisor.chosen
            exact = (
                distribution_version(chosen, self.interpreter.sites) if chosen and self.exact_torch else None
            )
            finished = finish(wheel, supervisor, exact, reporter)
        path, has_real_torch = deliver(finished.wheel, self.destination), bool(supervisor.spec.real_torch)
        return Built(
            source.label, path, finished.torch, finished.requirement, has_real_torch, finished.architectures
        )

    def _run_backend(
        self, environment: BuildEnvironment, supervisor: Supervisor, config: Config, real: RealTorch
    ) -> Path:
        why = "--no-stand-in is given"
        if self.stand_in is not False:
            try:
                wheel = environment.build_wheel(config)
            except BuildFailed as failure:
                if not failure.lacking or self.stand_in or supervisor.choose().runtime != "torch":
                    raise
                why = (
                    f"The build failed after asking for {failure.lacking}, which the stand-in for torch lacks"
                )
            else:
                if lacking := dict.fromkeys(supervisor.report.lacking):
                    self.reporter.note(
                        f"The build went on without {', '.join(lacking)}, which the stand-in for torch lacks. "
                        "If the wheel misses a feature, try --no-stand-in."
                    )
                return wheel
        if supervisor.choose().runtime != "torch":
            raise UsageError("--no-stand-in builds for pip's torch, and the runtime is cache.", "Drop one.")
        supervisor.use_real_torch(real.site_for(supervisor.choose(), why))
        return environment.build_wheel(config)


def _failed(source: Source, error: ProvisionError) -> Failed:
    if not isinstance(error, BuildFailed):
        return Failed(source.label, error, None)
    log = error.watch.keep_log(source.label.rstrip("/").rpartition("/")[2])
    return Failed(source.label, error.explained(source.label, log), log)
