"""Complete a build of torch with the operator packages that are wanted, or find a torch that has them."""

from __future__ import annotations

from dataclasses import replace

from provisioner.errors import Unavailable
from provisioner.model.plan import Plan
from provisioner.operators.releases import Releases
from provisioner.resolve import offered, release_0_1
from provisioner.resolve.query import Choice, Query
from provisioner.resolve.remembered import from_cache
from provisioner.resolve.resolver import Resolver
from provisioner.sources.archives import Archives
from provisioner.sources.catalog import Catalog
from provisioner.store.cache import Cache

_NEAREST, _VERSIONS_NAMED = 3, 8


def with_operators(
    query: Query, catalog: Catalog, archives: Archives, fixed: Choice | None, cache: Cache | None
) -> Choice:
    """The torch of a `fixed` choice stays. Else the one that the `cache` has for the request goes first."""
    offered.require("--ops", query.platform)
    bare = Query(replace(query.settings, ops=()))
    first = fixed or (from_cache(bare, cache) if cache else None)
    first = first or Resolver(bare, catalog).resolve(release_0_1.remembered(bare, cache) if cache else None)
    packages = [
        Releases(wanted, query.settings, catalog, archives) for wanted in query.lacking_ops(first.plan)
    ]
    plan = _completed(first.plan, packages)
    if isinstance(plan, Plan):
        return replace(first, plan=plan)
    lacking, nearest = plan, sorted(plan.misfits, key=lambda misfit: -misfit.nearness)[:_NEAREST]
    problem = f"No wheel of {lacking.wanted.label} fits torch {first.plan}"

    anything = Query(replace(bare.settings, torch="", archive=None, installed=False))
    others = [
        version
        for version in Resolver(anything, catalog).versions()
        if version != first.plan.version and all(each.may_serve(version, first.plan) for each in packages)
    ]
    for version in [] if fixed or query.settings.is_given else list(filter(query.fits_version, others)):
        try:
            other = Resolver(Query(replace(bare.settings, torch=f"=={version}")), catalog).resolve()
            if isinstance(plan := _completed(other.plan, packages), Plan):
                return replace(
                    other, plan=plan, reasons=(*other.reasons, f"{problem}, so an older torch is taken")
                )
        except Unavailable:
            pass  # That version lacks the flavour.
        others.remove(version)

    lines = [f"{problem}:", *(f"  {misfit.offer.link.filename}: {misfit.reason}" for misfit in nearest)]
    if not others:
        step = "Build its wheel for this torch with `provision wheel`, and give that to --ops."
        raise Unavailable("\n".join(lines), step)
    lines.append(f"There are wheels for torch {', '.join(others[:_VERSIONS_NAMED])}.")
    how = (
        "Name one of those with --torch"
        + f", and run `provision lock` to move {fixed and fixed.source}" * bool(fixed)
    )
    raise Unavailable("\n".join(lines), f"{how}.")


def _completed(plan: Plan, packages: list[Releases]) -> Plan | Releases:
    """Or the first package of which no wheel fits."""
    found = list(plan.ops)
    for releases in packages:
        if (package := releases.newest_for(plan)) is None:
            return releases
        found.append(package)
    return replace(plan, ops=tuple(sorted(found, key=lambda package: package.wheel.name)))
