"""Make a lock: choose each build of a matrix, and pin every byte of it."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from typing import Any

from provisioner.errors import IntegrityError, ProvisionError
from provisioner.plan import Artifact, Plan
from provisioner.report import Reporter
from provisioner.resolve.lockfile import Lock, read_lock, required_lock
from provisioner.resolve.want import Want
from provisioner.run import Run, open_run
from provisioner.settings.model import DEFAULT, FLAG, Settings
from provisioner.team.matrix import combinations, possible, warn_if_auto_gave_cpu
from provisioner.transfer.archive import Archive, check_every_member, use_archive

_AXES = ("torch", "flavour", "platform")


def make_lock(given: Mapping[str, Any], reporter: Reporter) -> Lock:
    """A build that the present lock has stays as it is, unless `upgrade` is given."""
    asked = combinations(given)
    old = read_lock(asked[0].lock_path)
    matrix = _matrix(asked, old)
    kept = {_key(each): _kept(old, each) for each in matrix}
    if asked[0].locked:
        return _unchanged(matrix, kept)

    plans = list(filter(None, kept.values()))
    if pending := [each for each in matrix if not kept[_key(each)]]:
        with open_run(asked[0], reporter, planning=True) as run:
            pins = {file.filename: file for plan in plans for file in plan.artifacts}
            for settings in pending:
                plan = run.resolver(Want(settings)).resolve().plan
                warn_if_auto_gave_cpu(settings, plan, reporter)
                if plan.unavailable:
                    reporter.warn(f"no source has {', '.join(plan.unavailable)}, which torch {plan} pins.")
                plans.append(_pinned(run, plan, pins))
    requested = {
        "torch": {settings.torch for settings in matrix},
        "flavour": {plan.flavour for plan in plans},
        "platform": {plan.platform for plan in plans},
    }
    return Lock({axis: sorted(values) for axis, values in requested.items()}, tuple(dict.fromkeys(plans)))


def _key(settings: Settings) -> tuple[str, str, str | None]:
    return settings.torch, settings.flavour, settings.platform


def _matrix(asked: list[Settings], old: Lock | None) -> list[Settings]:
    """What no flag names stays as the lock was asked, while the settings are among that."""
    first, carried = asked[0], {}
    for axis in _AXES if old else ():
        value, before = getattr(first, axis), old.requested[axis] if old else []
        if first.origin(axis) == DEFAULT or (first.origin(axis) != FLAG and value in (*before, "auto")):
            carried[axis] = before
    matrix = [
        replace(settings, **dict(zip(carried, values, strict=True)))  # type: ignore[arg-type]
        for settings in asked
        for values in product(*carried.values())
    ]
    return possible(list({_key(settings): settings for settings in matrix}.values()))


def _kept(old: Lock | None, settings: Settings) -> Plan | None:
    return Want(settings).best_of(old.plans) if old and not settings.upgrade else None


def _unchanged(matrix: list[Settings], kept: Mapping[Any, Plan | None]) -> Lock:
    path = matrix[0].lock_path
    old = required_lock(path, "--locked")
    if lacking := [str(Want(settings)) for settings in matrix if not kept[_key(settings)]]:
        raise ProvisionError(
            f"{path} has no {' and no '.join(lacking)}.", "Run `provision lock` without --locked."
        )
    return old


def _pinned(run: Run, plan: Plan, pins: dict[str, Artifact]) -> Plan:
    def pin(artifact: Artifact) -> Artifact:
        if known := pins.get(artifact.filename):
            if artifact.sha256 not in (None, known.sha256):
                raise IntegrityError(
                    f"{artifact.filename} is locked with sha256 {known.sha256}, and is now offered with "
                    f"{artifact.sha256}.",
                    "If the new file can be trusted, run `provision lock --upgrade`.",
                )
            return known
        if artifact.origin == "conda":
            return artifact
        file = run.open(artifact, plan)

        def read_record(archive: Archive) -> str | None:
            return archive.record_sha256

        record = use_archive(file, artifact.sha256, read_record, in_part=artifact.sha256 is not None)
        sha256 = artifact.sha256 or file.complete(None, check_every_member)
        return replace(artifact, size=file.size(), sha256=sha256, record_sha256=record)

    with ThreadPoolExecutor(8) as pool, run.stopping_on_error():
        new = dict(zip(plan.artifacts, pool.map(pin, plan.artifacts), strict=True))
    pins.update({artifact.filename: artifact for artifact in new.values()})
    return plan.with_artifacts(new)
