"""Find a request in the project's lock."""

from __future__ import annotations

from provisioner.errors import ProvisionError
from provisioner.lock.file import Lock, read_lock, required_lock
from provisioner.report import Reporter
from provisioner.resolve.query import Choice, Query
from provisioner.settings.model import LOCK_NAME, Settings


def project_lock(settings: Settings) -> Lock | None:
    return required_lock(settings, "--locked") if settings.locked else read_lock(settings.lock_path)


def from_lock(query: Query, reporter: Reporter) -> Choice | None:
    settings = query.settings
    lock = project_lock(settings)
    if lock is None or (settings.unpacked and not settings.locked):
        return None
    if plan := query.best_of(lock.plans):
        if settings.upgrade:
            reporter.warn(f"{LOCK_NAME} decides, not --upgrade. `provision lock --upgrade` moves it.")
        return Choice(plan, LOCK_NAME)
    source = "" if settings.source == "auto" else f" from --source {settings.source}"
    asked = f"{query} from --archive" if settings.archive else f"{query}{source}"
    problem = f"{settings.lock_path} has no {asked}; it has {', '.join(map(str, lock.plans))}."
    if settings.locked:
        raise ProvisionError(
            problem, "Run `provision lock --no-locked` with these settings, or drop --locked."
        )
    reporter.warn(f"{problem} Going on without it.")
    return None
