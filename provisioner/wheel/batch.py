"""`provision wheel`, from sources to finished wheels. One that fails does not stop the others."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from provisioner.emit.environment import as_variables
from provisioner.errors import ProvisionError, UsageError, explaining_os_errors
from provisioner.extension.architectures import host_gpus
from provisioner.extension.wheels import refuse_stubs
from provisioner.report import Reporter
from provisioner.settings.architectures import parse_list
from provisioner.settings.model import OPTIONS, Settings
from provisioner.system.processes import contained, unwinding_on_signals
from provisioner.system.turns import turn_at
from provisioner.wheel import workspace
from provisioner.wheel.destination import deliver
from provisioner.wheel.failure import BuildFailed
from provisioner.wheel.finishing import finish
from provisioner.wheel.interpreter import Interpreter
from provisioner.wheel.isolated import BuildEnvironment, Config
from provisioner.wheel.leftovers import hidden_in
from provisioner.wheel.pips import Pip
from provisioner.wheel.real_torch import RealTorch, distribution_version
from provisioner.wheel.sdists import source_folder
from provisioner.wheel.sources import Source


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
        locks: list[int] = []
        with unwinding_on_signals(), self._explaining(), workspace.reserved(locks) as root:
            real = RealTorch(self.interpreter, self.pip, root, self.reporter)
            for number, source in enumerate(sources, 1):
                if len(sources) > 1:
                    self.reporter.note(f"Building {source.label} ({number} of {len(sources)})")
                with workspace.emptied(root / "project") as folder:
                    outcome = self._outcome(source, folder, real, locks)
                yield outcome

    def _explaining(self) -> AbstractContextManager[None]:
        return workspace.explaining_lack_of_space(self.settings.cache_dir)

    def _outcome(self, source: Source, folder: Path, real: RealTorch, locks: list[int]) -> Built | Failed:
        try:
            with explaining_os_errors(), self._explaining(), ExitStack() as stack:
                with contained(locks):
                    project = source_folder(source, folder, self.settings, self.pip, self.reporter)
                turn = stack.enter_context(turn_at(project, self.reporter))
                stack.enter_context(hidden_in(project))
                stack.enter_context(contained([*locks, *turn]))
                environment = self._environment(project, folder)
                try:
                    with self._explaining():
                        return self._built(source, environment, folder, real)
                except BuildFailed as failure:
                    log = environment.watch.keep_log(source.label.rstrip("/").rpartition("/")[2])
                    error = failure.explained(source.label, log, environment.notes.all("lacking"))
                    return Failed(source.label, error, log)
        except ProvisionError as error:
            return Failed(source.label, error, None)

    def _environment(self, project: Path, folder: Path) -> BuildEnvironment:
        settings = self.settings
        # A folder has its own settings. An sdist is unpacked elsewhere, and is given ours.
        is_unpacked = project.is_relative_to(folder)
        if is_unpacked and settings.lock_path.exists():
            shutil.copyfile(settings.lock_path, project / settings.lock_path.name)
        variables = as_variables(settings, from_file=is_unpacked)
        origin = settings.origin("torch").shown if OPTIONS["torch"].variable in variables else None
        return BuildEnvironment(
            project, folder, self.interpreter, self.pip, variables, self.requirements, self.reporter, origin
        )

    def _built(self, source: Source, environment: BuildEnvironment, folder: Path, real: RealTorch) -> Built:
        config, notes = {**self.config, **source.config}, environment.notes
        why = "--no-stand-in is given" if self.stand_in is False else None
        if not why:
            try:
                wheel = environment.build_wheel(config)
            except BuildFailed as failure:
                lacking = next(
                    (name for name in notes.all("lacking") if f"{name} is not in" in failure.reason), None
                )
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
        target = environment.target() if notes.last("target") else None
        exact = distribution_version(target, self.interpreter.sites) if target and self.exact_torch else None
        arch = target.arch if target else self.settings.arch
        gpus = host_gpus() if arch == "native" else [each.number for each in parse_list(arch or "")]
        finished = finish(wheel, target, folder, exact, gpus, self.reporter)
        path = deliver(finished.wheel, self.destination)
        torch = f"{target.version}+{target.flavour}" if target else None
        return Built(source.label, path, torch, finished.requirement, bool(why), finished.architectures)
