"""Which builds `cache warm` and `cache key` mean: those that the flags name, or the whole lock."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from provisioner import flow
from provisioner.errors import UsageError
from provisioner.plan import Plan, short_hash
from provisioner.report import Reporter
from provisioner.resolve.known import project_lock
from provisioner.resolve.lockfile import Lock
from provisioner.resolve.want import Choice, Want
from provisioner.settings.model import DEFAULT, LOCK_NAME, Settings, load_settings

BUILD_AXES = ("torch", "flavour", "platform")
AXES = (*BUILD_AXES, "profile")


@dataclass(frozen=True)
class Entry:
    settings: Settings
    choice: Choice | None = None  # from the lock

    @property
    def may_be_cuda(self) -> bool:
        return self.choice.plan.is_cuda if self.choice else self.settings.flavour != "cpu"


def combinations(given: Mapping[str, Any]) -> list[Settings]:
    """The settings for each combination of the flags that repeat."""
    axes = {axis: given.get(axis) or [None] for axis in AXES}
    every = [
        load_settings({**given, **dict(zip(axes, values, strict=True))}) for values in product(*axes.values())
    ]
    kept = possible(every)
    if {each.platform for each in kept} != {each.platform for each in every}:
        raise UsageError("macOS has no CUDA builds.", "Add --flavour cpu.")
    return kept


def possible(every: list[Settings]) -> list[Settings]:
    """A matrix may cross CUDA flavours with macOS, where there are none."""
    return [each for each in every if each.flavour in ("auto", "cpu") or "macos" not in (each.platform or "")]


def entries(given: Mapping[str, Any]) -> Iterator[Entry]:
    for settings in combinations(given):
        lock = project_lock(settings)
        plans = _locked_plans(settings, lock) if lock else []
        for plan in plans:
            yield Entry(replace(settings, platform=plan.platform), Choice(plan, LOCK_NAME))
        if not plans:
            yield Entry(settings)


def _locked_plans(settings: Settings, lock: Lock) -> list[Plan]:
    """Flags and variables narrow the lock. The project's file names one build of it, and so does not."""

    def fitting(settings: Settings) -> list[Plan]:
        wants = (
            (plan, Want(replace(settings, platform=settings.platform or plan.platform)))
            for plan in lock.plans
        )
        return [plan for plan, want in wants if want.fits(plan)]

    widened = settings
    for axis, anything in (("torch", ""), ("flavour", "auto"), ("platform", None)):
        if settings.origin(axis) == str(settings.file):
            widened = replace(widened, **{axis: anything})  # type: ignore[arg-type]
    plans = fitting(widened)
    if not plans or (not fitting(settings) and not _is_narrowed(settings)):
        return []  # The ordinary flow then warns, or fails under --locked.
    if settings.flavour == "auto" and settings.origin("flavour") not in (DEFAULT, str(settings.file)):
        return list(filter(None, [Want(widened).best_of(plans)]))
    return plans


def _is_narrowed(settings: Settings) -> bool:
    return any(settings.origin(axis) not in (DEFAULT, str(settings.file)) for axis in BUILD_AXES)


def warn_if_auto_gave_cpu(settings: Settings, plan: Plan, reporter: Reporter) -> None:
    if (
        settings.flavour == "auto"
        and not plan.is_cuda
        and plan.platform.startswith("linux")
        and not settings.archive
    ):
        reporter.warn(
            "the flavour is auto, which gives cpu on this host. For CUDA, name one, as in --flavour cu128."
        )


def cache_key(given: Mapping[str, Any], reporter: Reporter) -> str:
    """A tree's name stands for its content, so the key is made of the names."""
    names = set()
    for entry in entries(given):
        plan = (entry.choice or flow.choose(entry.settings, reporter, pinned=True)).plan
        if not entry.choice:
            warn_if_auto_gave_cpu(entry.settings, plan, reporter)
        names.add(plan.prefix_name(entry.settings.profile))
        if entry.settings.nvcc and plan.is_cuda:
            names.add(plan.toolkit_name)
    return f"provision-v1-{short_hash(sorted(names))}"
