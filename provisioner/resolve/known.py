"""The answers that need no source: the project's lock, then what the cache remembers."""

from __future__ import annotations

from provisioner.errors import ProvisionError
from provisioner.report import Reporter
from provisioner.resolve.lockfile import Lock, read_lock, required_lock
from provisioner.resolve.want import Choice, Want
from provisioner.settings.model import LOCK_NAME, Settings
from provisioner.store.cache import Cache

REMEMBERED = "the cache, which remembers this request (--upgrade looks for newer)"


def project_lock(settings: Settings) -> Lock | None:
    return required_lock(settings.lock_path, "--locked") if settings.locked else read_lock(settings.lock_path)


def from_lock(want: Want, reporter: Reporter) -> Choice | None:
    lock = project_lock(want.settings)
    if lock is None:
        return None
    if plan := want.best_of(lock.plans):
        if want.settings.upgrade:
            reporter.warn(f"{LOCK_NAME} decides, not --upgrade. `provision lock --upgrade` moves it.")
        return Choice(plan, LOCK_NAME)
    settings = want.settings
    source = "--archive" if settings.archive else f"--source {settings.source}"
    asked = f"{want}" if source == "--source auto" else f"{want} from {source}"
    problem = f"{settings.lock_path} has no {asked}; it has {', '.join(map(str, lock.plans))}."
    if settings.locked:
        raise ProvisionError(problem, "Run `provision lock` with these settings, or drop --locked.")
    reporter.warn(f"{problem} Going on without it.")
    return None


def from_cache(want: Want, cache: Cache) -> Choice | None:
    settings = want.settings
    if settings.upgrade and not settings.offline:
        return None
    remembered = cache.recall(want.key)
    if not settings.offline:
        return Choice(remembered, REMEMBERED) if remembered else None
    cached = [plan for plan in cache.plans() if plan.is_cuda or not want.cuda_required]
    # With no network, a build that is here in this profile beats one that is only remembered.
    ready = [
        plan
        for plan in cached
        if any(cache.prefix(plan, kind).exists() for kind in (settings.profile, "full"))
    ]
    if remembered and remembered.prefix_name("full") in {plan.prefix_name("full") for plan in ready}:
        return Choice(remembered, REMEMBERED)
    if not settings.archive and (plan := want.best_of(ready)):
        return Choice(plan, "the cache (--offline)")
    return Choice(remembered, REMEMBERED) if remembered else None
