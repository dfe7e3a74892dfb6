"""Find a request in what the cache remembers."""

from __future__ import annotations

from dataclasses import replace

from provisioner.model.plan import Plan
from provisioner.resolve import release_0_1
from provisioner.resolve.query import Choice, Query
from provisioner.settings.model import Layer, Settings
from provisioner.store.cache import Cache
from provisioner.urls import is_local, local_path

REMEMBERED = "the cache, which remembers this request (--upgrade looks for newer)"


def from_cache(query: Query, cache: Cache) -> Choice | None:
    settings = query.settings
    if settings.upgrade and not settings.offline:
        return None
    remembered = cache.recall(query.key)
    if not remembered and settings.torch and settings.comes_from("torch", Layer.DEFAULT):
        # The version is the Python project's. What this project was given without it stays, if it fits.
        flavours = (
            [settings.flavour, None] if settings.comes_from("flavour", Layer.DEFAULT) else [settings.flavour]
        )
        earlier = (cache.recall(Query(replace(settings, torch="", flavour=each)).key) for each in flavours)
        remembered = next((plan for plan in earlier if plan and query.fits(plan)), None)
    if not remembered and (settings.offline or settings.is_given):  # No index has a say in this torch.
        remembered = release_0_1.remembered(query, cache)
    if remembered and _has_rebuilt_wheel(remembered, settings):
        remembered = None
    if not settings.offline:
        return Choice(remembered, REMEMBERED) if remembered else None
    cached = [plan for plan in cache.plans() if plan.is_cuda or not query.auto.cuda_required]
    cached = [plan for plan in cached if settings.is_given or not plan.torch.is_folder]
    cached = [plan for plan in cached if not query.lacking_ops(plan)]
    cached = [plan for plan in cached if not _has_rebuilt_wheel(query.narrowed(plan), settings)]
    # With no network, a build that is here in this profile beats one that is only remembered.
    ready = [
        plan
        for plan in cached
        if any(cache.tree(plan, kind).exists() for kind in (settings.prefix_kind, "full"))
    ]
    if remembered and remembered.prefix_name("full") in {plan.prefix_name("full") for plan in ready}:
        return Choice(remembered, REMEMBERED)
    if not settings.is_given and (plan := query.best_of(ready)):
        return Choice(plan, "the cache (--offline)")
    return Choice(remembered, REMEMBERED) if remembered else None


def _has_rebuilt_wheel(plan: Plan, settings: Settings) -> bool:
    """People build their own operator package again, under the same name, into a folder of find-links."""
    if not plan.ops:
        return False
    from provisioner.archive.folder import sha256_of

    places = settings.find_links or [place.url for place in settings.installers.find_links]
    for package in plan.ops:
        files = (local_path(place) / package.wheel.filename for place in places if is_local(place))
        digests = {sha256_of(file).hex() for file in files if file.is_file()}
        if digests and package.wheel.sha256 not in digests:
            return True
    return False
