"""Decide which torch the extensions of a project are built for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from provisioner import flow
from provisioner.errors import Unavailable
from provisioner.extension.build_files import declared_torch
from provisioner.extension.context import current, reporter
from provisioner.lock.lookup import project_lock
from provisioner.model.flavour import Flavour
from provisioner.model.versions import Identity, dotted, release_numbers
from provisioner.resolve import releases
from provisioner.resolve.query import Query
from provisioner.settings import values
from provisioner.settings.model import Layer, Settings, load_settings
from provisioner.settings.unpacked import torch_among


class Installed(NamedTuple):
    site: Path
    identity: Identity


@dataclass(frozen=True)
class Target:
    """Every field is plain JSON."""

    version: str
    flavour_name: str
    # None where no request may be made.
    plan: dict[str, Any] | None
    # From these, any process gets the same settings.
    folder: str
    overrides: dict[str, str]
    cuda_required: bool
    # The settings that matter to the build's own process.
    runtime: str
    nvcc: bool
    label_origin: str | None
    is_flavour_named: bool
    arch: str | None

    @property
    def flavour(self) -> Flavour:
        return Flavour.parse(self.flavour_name)

    @property
    def settings(self) -> Settings:
        return replace(load_settings(self.overrides, Path(self.folder)), cuda_required=self.cuda_required)


def installed_in(sites: list[str]) -> Installed | None:
    torch = torch_among(sites)
    return torch and Installed(torch.path.parent, torch.identity)


def choose_target(installed: Installed | None, cuda_required: bool, may_request: bool) -> Target:
    own = replace(load_settings(), cuda_required=cuda_required)
    beside_torch = own.runtime == "torch"
    is_followed = installed and beside_torch and not own.is_given
    followed = _following(installed.identity, own) if installed and is_followed else {}
    # The build cannot see the environment that `installed` means, so that torch is named by its folder.
    its_files = {"torch": "latest", "archive": str(installed.site / "torch")} if installed else {}
    if own.installed and not own.archive:
        followed = its_files
    overrides = {
        "profile": "build" if beside_torch else "lean" if own.profile == "lean" else "full",
        **followed,
    }
    settings, plan = replace(load_settings(overrides), cuda_required=cuda_required), None
    if may_request:
        try:
            choice = flow.choose(settings, reporter)
        except Unavailable:
            if not (is_followed and followed) or project_lock(own):
                raise
            # A nightly that upstream has deleted, or a build of the user's own.
            overrides |= its_files
            settings = replace(load_settings(overrides), cuda_required=cuda_required)
            choice = flow.choose(settings, reporter)
        is_guess = beside_torch and not (settings.torch or settings.is_given or project_lock(settings))
        declared = declared_torch(Path.cwd()) if is_guess and own.comes_from("torch", Layer.DEFAULT) else ""
        if declared and not values.allows(declared, choice.plan.version):
            overrides["torch"] = declared
            settings = replace(load_settings(overrides), cuda_required=cuda_required)
            choice = replace(flow.choose(settings, reporter), source=f"the project's torch{declared}")
        plan, version, flavour = choice.plan.to_json(), choice.plan.version, choice.plan.flavour
        why = f"the installed torch {installed.identity}" if installed and followed else choice.source
        why = (
            why
            if own.comes_from("torch", Layer.DEFAULT)
            else current().torch_origin or own.origin("torch").shown
        )
        runtime = "pip's torch" if beside_torch else "the cache"
        reporter.note(f"building for torch {choice.plan} (from {why}), to run against {runtime}")
        if is_guess and "==" not in declared:
            reporter.warn(
                f"no version is set and no installed torch can be seen from the build, so {version} "
                f'{flavour} is a guess. Set LIBTORCH_VERSION, or torch = "..." in [tool.provision].'
            )
    elif own.installed and installed and installed.identity.flavour:
        version, flavour = installed.identity.version, installed.identity.flavour
    else:  # Good enough for a setup.py that is only asked to list its sources.
        numbers = release_numbers(settings.torch.lstrip("=>~")) or (2, max(releases.RELEASES))
        version = dotted((*numbers, 0, 0)[:3])
        flavour = settings.flavour or releases.usual_index_flavour(version)
    label_origin = own.origin("local_label").shown if own.local_label else None
    is_named = settings.flavour is not None or own.lock_path.exists()
    return Target(
        version,
        str(flavour),
        plan,
        str(Path.cwd()),
        overrides,
        cuda_required,
        own.runtime,
        own.nvcc,
        label_origin,
        is_named,
        own.arch,
    )


def _following(installed: Identity, settings: Settings) -> dict[str, str]:
    """What the installed torch fills in of all that the settings and the lock leave open."""
    if installed.flavour is None:
        reporter.warn(
            f"the installed torch {installed} is not a cpu or CUDA build of 2.0 or newer, so it is passed over."
        )
        return {}
    named = None if settings.comes_from("flavour", Layer.DEFAULT) else settings.flavour
    followed = replace(settings, torch=f"=={installed.version}", flavour=named or installed.flavour)
    lock = project_lock(settings)
    if values.allows(settings.torch or followed.torch, installed.version) and (
        lock is None or any(map(Query(followed).fits, lock.plans))
    ):
        return {"torch": followed.torch, "flavour": str(followed.flavour)}
    reporter.warn(f"the installed torch {installed} is not the build that the settings or the lock ask for.")
    return {}
