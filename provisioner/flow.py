"""The main flow: from settings to a prefix. A prefix that is there costs no heavy import and no write."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from provisioner.errors import ProvisionError, Unavailable
from provisioner.plan import PROFILES, Plan, cuda_version
from provisioner.report import Reporter
from provisioner.resolve.host import host_platform
from provisioner.resolve.known import from_cache, from_lock
from provisioner.resolve.lockfile import read_lock
from provisioner.resolve.want import Choice, Want
from provisioner.settings.model import DEFAULT, Settings
from provisioner.store.cache import Cache
from provisioner.store.facts import Facts, read_facts

if TYPE_CHECKING:
    from provisioner.run import Run


@dataclass(frozen=True)
class Outcome:
    choice: Choice
    path: Path
    facts: Facts
    cuda_home: Path | None = None
    compiler: Facts | None = None
    was_cached: bool = True
    downloaded_bytes: int = 0


def obtain(settings: Settings, reporter: Reporter, choice: Choice | None = None) -> Outcome:
    """The prefix that the settings ask for, or that of a `choice` already made."""
    want, cache = Want(settings), Cache(settings.cache_dir)
    given = choice or from_lock(want, reporter)
    choice = given or from_cache(want, cache)
    if choice is None and not cache.is_writable:
        choice = choose(settings, reporter)  # It may hold this build under another request's name.
    if choice and (outcome := _cached(settings, cache, choice, reporter)):
        return outcome

    from provisioner.run import open_run

    with open_run(settings, reporter) as run, run.writer.lock(want.key, f"provisioning {want}"):
        # Whoever held the lock may have answered this same request.
        known = given or from_cache(want, cache)
        choice = known or run.resolver(want).resolve()
        _check_before_download(settings, choice.plan)
        if not known or not choice.plan.torch.sha256:
            choice = Choice(run.pin(choice.plan), choice.source, choice.reasons)
        was_cached = _cached(settings, cache, choice, reporter) is not None
        _make_trees(run, choice.plan, settings.profile, nvcc=settings.nvcc and choice.plan.is_cuda)
        if not given or choice.plan != given.plan:
            cache.remember(want.key, choice.plan)
    if outcome := _cached(settings, cache, choice, reporter, was_cached, run.http.received):
        return outcome
    raise ProvisionError(f"The prefix of {choice.plan} was removed as it was made.", "Run the command again.")


def choose(settings: Settings, reporter: Reporter, *, dry_run: bool = False, pinned: bool = False) -> Choice:
    """What `obtain` would take, with nothing unpacked. To be `pinned`, a zip has to be downloaded."""
    want, cache = Want(settings), Cache(settings.cache_dir)
    if choice := from_lock(want, reporter) or from_cache(want, cache):
        return choice

    from provisioner.run import open_run

    with open_run(settings, reporter, planning=True) as run:
        run.reader.may_download = not dry_run
        choice = run.resolver(want).resolve()
        plan = run.pin(choice.plan, download=pinned)
    if not dry_run and cache.is_writable and plan.torch.sha256 and not plan.unavailable:
        cache.remember(want.key, plan)
    return Choice(plan, choice.source, choice.reasons)


def repair(tree: Path, settings: Settings, reporter: Reporter) -> None:
    """Make a damaged tree again from its own Plan, and put its files right where they are."""
    from provisioner.run import open_run

    cache, facts = Cache(settings.cache_dir), read_facts(tree)
    # If the tree's own facts are damaged too, its name still says which of the known Plans it is.
    lock = read_lock(settings.lock_path)
    for plan in (*([facts.plan] if facts else ()), *cache.remembered(), *(lock.plans if lock else ())):
        profile = next((profile for profile in PROFILES if cache.prefix(plan, profile) == tree), None)
        if profile or cache.toolkit(plan) == tree:
            with open_run(settings, reporter) as run:
                _make_trees(run, plan, profile, nvcc=not profile, repair=True)
            return
    raise ProvisionError(f"Nothing says what {tree} was made from.", "Provision that build again.")


def _make_trees(run: Run, plan: Plan, profile: str | None, *, nvcc: bool, repair: bool = False) -> None:
    from provisioner.assemble.prefix import fill_prefix
    from provisioner.assemble.toolkit import fill_toolkit

    def is_stale(tree: Path) -> bool:
        return repair or (tree.exists() and _whole(run.cache, tree, plan) is None)

    if profile:
        prefix = run.cache.prefix(plan, profile)
        run.writer.ensure(prefix, lambda tree: fill_prefix(run, plan, profile, tree), repair=is_stale(prefix))
    if nvcc:
        toolkit = run.cache.toolkit(plan)
        run.writer.ensure(toolkit, lambda tree: fill_toolkit(run, plan, tree), repair=is_stale(toolkit))


def _cached(
    settings: Settings,
    cache: Cache,
    choice: Choice,
    reporter: Reporter,
    was_cached: bool = True,
    downloaded: int = 0,
) -> Outcome | None:
    plan = choice.plan
    path = cache.prefix(plan, settings.profile)
    toolkit = cache.toolkit(plan) if settings.nvcc and plan.is_cuda else None
    facts, compiler = _whole(cache, path, plan), _whole(cache, toolkit, plan) if toolkit else None
    if facts is None or (toolkit and compiler is None):
        return None
    if settings.nvcc and not plan.is_cuda:
        reporter.warn("a cpu build has no nvcc.")
    for tree in filter(None, (path, toolkit)):
        cache.note_use(tree)
    return Outcome(choice, path, facts, toolkit, compiler, was_cached, downloaded)


def _whole(cache: Cache, tree: Path, plan: Plan) -> Facts | None:
    """A tree read by ranges without a lock serves one only if it saw the RECORDs that the lock pins."""
    facts = cache.whole(tree)
    pinned = {artifact.filename: artifact.record_sha256 for artifact in plan.artifacts}
    if facts and all(
        pinned.get(used["filename"]) in (None, used["record_sha256"]) for used in facts.artifacts
    ):
        return facts
    return None


def _check_before_download(settings: Settings, plan: Plan) -> None:
    from provisioner.resolve.libc import check_libc

    # Naming the platform says that the prefix is for another machine.
    if settings.origin("platform") == DEFAULT and plan.platform == host_platform():
        check_libc(plan)
    if settings.nvcc and plan.is_cuda and not plan.compiler:
        major = cuda_version(plan.flavour)[0]
        raise Unavailable(
            f"Neither the package index nor conda-forge has an nvcc for {plan.flavour} on {plan.platform}.",
            f"Install a CUDA {major} toolkit, set CUDA_HOME to it, and leave out --nvcc.",
        )
