"""What keeps the locks, caches and mirrors of release 0.1.0 working. Its CUDA_HOME had nvcc alone."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace

from provisioner.model.plan import Plan
from provisioner.resolve import tools
from provisioner.resolve.query import Query
from provisioner.settings.model import Settings
from provisioner.store.cache import Cache

ONLY_NVCC = (
    "this CUDA_HOME has the compiler, but not the libraries' headers and link names. To get them, run once "
    "with a network and a writable cache; if there is a lock, run `provision lock` first."
)


def remembered(query: Query, cache: Cache) -> Plan | None:
    """It left pip's and uv's sources out of the key, so its answer holds only if they still offer it."""
    is_moved = query.own_key != query.key and (query.settings.offline or not query.settings.upgrade)
    plan = cache.recall(query.own_key) if is_moved else None
    is_later = (
        plan and "extras" in json.loads((cache.requests / f"{query.own_key}.json").read_bytes())["plan"]
    )
    return None if is_later else plan


def substitutes(settings: Settings, plan: Plan, cache: Cache) -> Iterator[Plan]:
    """Plans whose trees serve where the cache lacks those of this one."""
    if (
        settings.nvcc and settings.locked and plan.extras is None
    ):  # A run without --locked may have warmed it.
        yield tools.as_remembered(plan, cache)
    if settings.offline or not cache.is_writable:
        yield with_only_nvcc(plan)


def with_only_nvcc(plan: Plan) -> Plan:
    """What built with nvcc alone must still build where the rest of CUDA_HOME cannot be had."""
    return replace(plan, extras=None)
