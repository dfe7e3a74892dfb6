"""The main flow: from settings to a prefix. A prefix that is there costs no heavy import and no write."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from provisioner.emit.flags import BuildFlags, build_flags
from provisioner.emit.in_prefix import add_to_staged, ensure_package
from provisioner.errors import NetworkError, ProvisionError, Unavailable
from provisioner.lock.file import read_lock
from provisioner.lock.lookup import from_lock
from provisioner.model.plan import TOOL_KINDS, Plan, Profile
from provisioner.report import Reporter
from provisioner.resolve import tools
from provisioner.resolve.host import host_name
from provisioner.resolve.query import Choice, Query
from provisioner.resolve.remembered import from_cache, from_release_0_1
from provisioner.settings.model import Settings
from provisioner.store.cache import Cache
from provisioner.store.facts import Facts, read_facts

if TYPE_CHECKING:
    from provisioner.sources.archives import Archives
    from provisioner.sources.catalog import Catalog
    from provisioner.store.writer import Writer


@dataclass(frozen=True)
class Outcome:
    choice: Choice
    flags: BuildFlags
    # Those of the prefix, and then of the compilers.
    facts: list[Facts]
    was_cached: bool = True
    downloaded_bytes: int = 0


def obtain(settings: Settings, reporter: Reporter, choice: Choice | None = None) -> Outcome:
    """The prefix that the settings ask for, or that of a `choice` already made."""
    query, cache = Query(settings), Cache(settings.cache_dir)
    fixed = choice or from_lock(query, reporter)
    # A cache that cannot be written to may hold this build under another request's name.
    known = fixed or (from_cache(query, cache) if cache.is_writable else choose(settings, reporter))
    if known is None:
        return _provision(query, fixed, reporter)
    known = replace(known, plan=with_tools(settings, known.plan, reporter))
    if not lacks_extras(settings, known.plan) and (outcome := _open_trees(settings, known, reporter)):
        return outcome
    if (
        settings.nvcc and settings.locked and known.plan.extras is None
    ):  # A run without --locked may have warmed it.
        whole = replace(known, plan=tools.as_remembered(known.plan, cache))
        if outcome := _open_trees(settings, whole, reporter):
            return outcome
    # What built with nvcc alone must still build where the rest of CUDA_HOME cannot be had.
    bare = replace(known, plan=replace(known.plan, extras=None))
    if (settings.offline or not cache.is_writable) and (outcome := _open_trees(settings, bare, reporter)):
        return outcome
    return _provision(query, fixed, reporter)


def with_fit_compiler(settings: Settings, outcome: Outcome, nvcc: Path | None, reporter: Reporter) -> Outcome:
    """Adds our gcc unasked, where the host's cannot serve and the user has not chosen."""
    from provisioner.emit.host_compiler import is_users_choice, why_unfit

    flags = outcome.flags
    is_open = settings.gcc is None and not is_users_choice() and flags.plan.platform.system.is_gnu
    if not is_open or flags.plan.platform.name != host_name() or not (reason := why_unfit(flags, nvcc)):
        return outcome
    reporter.note(f"Using our gcc, because {reason} (--no-gcc keeps the host's)")
    try:
        return obtain(replace(settings, gcc=True), reporter, outcome.choice)
    except (ProvisionError, OSError) as error:
        reporter.warn(f"our gcc cannot be had, so the host's stays. {error}")
        return outcome


def _provision(query: Query, fixed: Choice | None, reporter: Reporter) -> Outcome:
    from provisioner.resolve.resolver import Resolver
    from provisioner.sources.connect import connect
    from provisioner.store.writer import Writer

    settings, cache = query.settings, Cache(query.settings.cache_dir)
    writer = Writer(cache, reporter)
    with connect(settings, reporter) as (catalog, archives), writer.lock(query.key, f"provisioning {query}"):
        known = fixed or from_cache(query, cache)  # Whoever held the lock may have answered this request.
        choice = known or Resolver(query, catalog).resolve(from_release_0_1(query, cache))
        _check_before_download(settings, choice.plan)
        if not cache.tree(choice.plan, settings.prefix_kind).exists():
            Query(replace(settings, platform=choice.plan.platform)).warn_if_unusable(choice.plan, reporter)
        if not known or not choice.plan.torch.sha256:
            choice = replace(choice, plan=archives.with_digests(choice.plan))
        plan = with_tools(settings, choice.plan, reporter)

        def make(settings: Settings, plan: Plan) -> list[bool]:
            trees = wanted_trees(settings, plan)
            return [_make_tree(kind, tree, plan, archives, writer, reporter) for kind, tree in trees.items()]

        made = make(replace(settings, nvcc=False), plan)
        if lacks_extras(settings, plan) and cache.tree(plan, "nvcc").exists() and not settings.upgrade:
            catalog.indexes.patient = False  # What builds with no network must not wait for one each time.
        try:
            plan = _with_extras(settings, plan, catalog, archives, reporter)
            made += make(settings, plan)
        except (NetworkError, Unavailable) as error:  # A mirror may have nvcc, and not the rest of CUDA_HOME.
            reporter.note(error.cause)
            archives.workers.resume()
            made += make(settings, plan := replace(plan, extras=None))
        if choice != fixed and _is_lasting(settings, choice, catalog):
            cache.remember(query.key, choice.plan)
        choice = replace(choice, plan=plan)
    if outcome := _open_trees(settings, choice, reporter):
        return replace(outcome, was_cached=not any(made), downloaded_bytes=catalog.downloaded_bytes)
    raise ProvisionError(f"The prefix of {choice.plan} was removed as it was made.", "Run the command again.")


def choose(settings: Settings, reporter: Reporter, *, dry_run: bool = False, pinned: bool = False) -> Choice:
    """What `obtain` would take, with nothing unpacked. To be `pinned`, a zip has to be downloaded."""
    query, cache = Query(settings), Cache(settings.cache_dir)
    if choice := from_lock(query, reporter) or from_cache(query, cache):
        return choice

    from provisioner.resolve.resolver import Resolver
    from provisioner.sources.connect import connect

    with connect(settings, reporter, planning=True) as (catalog, archives):
        catalog.reader.may_download = not dry_run
        choice = Resolver(query, catalog).resolve(from_release_0_1(query, cache))
        plan = archives.with_digests(choice.plan, download=pinned)
    is_final = plan.torch.sha256 and not plan.unavailable and _is_lasting(settings, choice, catalog)
    if is_final and not dry_run and cache.is_writable:
        cache.remember(query.key, plan)
    return replace(choice, plan=plan)


def _is_lasting(settings: Settings, choice: Choice, catalog: Catalog) -> bool:
    """Not an answer that an index was missing from. With no network, a folder's plan has no compiler."""
    return choice.is_confirmed and not catalog.indexes.failed and not (settings.offline and settings.unpacked)


def with_tools(settings: Settings, plan: Plan, reporter: Reporter, *, may_ask: bool = False) -> Plan:
    """The plan, with what the settings want for compiling as far as that is known without the sources."""
    wants_extras = settings.nvcc and not settings.locked and (settings.offline or not settings.upgrade)
    plan = tools.as_remembered(
        plan, Cache(settings.cache_dir), with_extras=wants_extras, with_gcc=bool(settings.gcc)
    )
    if may_ask and lacks_extras(settings, plan):
        from provisioner.sources.connect import connect

        with connect(settings, reporter, planning=True) as (catalog, archives):
            return _with_extras(settings, plan, catalog, archives, reporter)
    return plan


def lacks_extras(settings: Settings, plan: Plan) -> bool:
    return settings.nvcc and bool(plan.compiler) and plan.extras is None and not settings.locked


def _with_extras(
    settings: Settings, plan: Plan, catalog: Catalog, archives: Archives, reporter: Reporter
) -> Plan:
    from provisioner.resolve.resolver import Resolver

    if lacks_extras(settings, plan):
        plan, cache = (
            archives.with_digests(Resolver(Query(settings), catalog).with_extras(plan)),
            Cache(settings.cache_dir),
        )
        if not plan.extras:
            reporter.warn(
                "no source had the headers of NVML, NPP, nvJPEG and the profiler API, so CUDA_HOME lacks them. "
                "--upgrade looks again."
            )
        # Finding none with no network is no answer for good.
        if cache.is_writable and not catalog.indexes.failed and (plan.extras or not settings.offline):
            cache.remember(tools.extras_key(plan), replace(plan, gcc=()))
    return plan


def repair(tree: Path, settings: Settings, reporter: Reporter) -> None:
    """Make a damaged tree again from its own Plan, and put its files right where they are."""
    from provisioner.sources.connect import connect
    from provisioner.store.writer import Writer

    cache, facts, lock = Cache(settings.cache_dir), read_facts(tree), read_lock(settings.lock_path)
    # If the tree's own facts are damaged too, its name still says which of the known Plans it is.
    for plan in (*([facts.plan] if facts else ()), *cache.remembered(), *(lock.plans if lock else ())):
        plan = tools.as_remembered(plan, cache, with_gcc=True)
        for kind, path in cache.trees_of(plan).items():
            if path == tree:
                with connect(settings, reporter) as (_, archives):
                    _make_tree(kind, tree, plan, archives, Writer(cache, reporter), reporter, repair=True)
                return
    raise ProvisionError(f"Nothing says what {tree} was made from.", "Provision that build again.")


def wanted_trees(settings: Settings, plan: Plan) -> dict[str, Path]:
    """By kind, the prefix first."""
    kinds = [settings.prefix_kind]
    if settings.nvcc and plan.is_cuda:
        kinds.append("nvcc" if plan.extras is None else "cuda")
    if settings.gcc:
        kinds.append("gcc")
    return {kind: Cache(settings.cache_dir).tree(plan, kind) for kind in kinds}


def _open_trees(settings: Settings, choice: Choice, reporter: Reporter) -> Outcome | None:
    """None unless the cache has them all."""
    cache, trees = Cache(settings.cache_dir), wanted_trees(settings, choice.plan)
    facts = [found for tree in trees.values() if (found := cache.whole(tree, choice.plan))]
    if len(facts) < len(trees):
        return None
    if settings.nvcc and not choice.plan.is_cuda:
        reporter.warn("a cpu build has no nvcc.")
    if "nvcc" in trees:
        reporter.warn(
            "this CUDA_HOME has the compiler, but not the libraries' headers and link names. To get them, run once "
            "with a network and a writable cache; if there is a lock, run `provision lock` first."
        )
    for tree in trees.values():
        cache.note_use(tree)
    cuda_home = trees.get("cuda") or trees.get("nvcc")
    flags = build_flags(trees[settings.prefix_kind], facts[0], cuda_home, trees.get("gcc"))
    ensure_package(flags, cache, reporter)
    return Outcome(choice, flags, facts)


def _make_tree(
    kind: str,
    tree: Path,
    plan: Plan,
    archives: Archives,
    writer: Writer,
    reporter: Reporter,
    repair: bool = False,
) -> bool:
    """False if it was there by now."""
    from provisioner.assemble.fetcher import Fetcher
    from provisioner.assemble.gcc import fill_gcc
    from provisioner.assemble.prefix import fill_prefix
    from provisioner.assemble.toolkit import fill_toolkit

    # A tree's facts must not depend on which other trees were wanted with it.
    plan = replace(
        plan, extras=plan.extras if kind == "cuda" else None, gcc=plan.gcc if kind == "gcc" else ()
    )

    def fill(root: Path) -> None:
        with Fetcher(archives, plan, root.parent, writer.cache, reporter) as fetcher:
            if kind == "gcc":
                fill_gcc(fetcher, plan, root)
            elif kind in ("nvcc", "cuda"):
                fill_toolkit(fetcher, plan, kind, root)
            else:
                fill_prefix(fetcher, plan, Profile.parse(kind), root, reporter)
        if kind not in TOOL_KINDS and (facts := read_facts(root)):
            add_to_staged(build_flags(root, facts))

    return writer.ensure(tree, plan, fill, repair=repair)


def _check_before_download(settings: Settings, plan: Plan) -> None:
    from provisioner.resolve.libc import check_libc

    if settings.platform is None:  # Naming the platform says that the prefix is for another machine.
        check_libc(plan)
    if settings.gcc:
        tools.with_gcc(plan)
    if settings.nvcc and plan.is_cuda and not plan.compiler:
        raise Unavailable(
            f"Neither the package index nor conda-forge has an nvcc for {plan.flavour} on {plan.platform}.",
            f"Install a CUDA {plan.flavour.major} toolkit, set CUDA_HOME to it, and leave out --nvcc.",
        )
