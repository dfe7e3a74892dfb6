"""Decide which torch the extensions of a project are built for."""

from __future__ import annotations

import sys
import sysconfig
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from provisioner.errors import ProvisionError, Unavailable
from provisioner.extension import uv
from provisioner.extension.project import cuda_sources
from provisioner.extension.spec import BuildSpec, Chosen
from provisioner.lock.file import Lock
from provisioner.lock.lookup import project_lock
from provisioner.model.versions import Identity, dotted, full_version, release_numbers
from provisioner.report import Reporter
from provisioner.resolve import offered, releases
from provisioner.resolve.host import host_platform
from provisioner.resolve.query import Choice, Query
from provisioner.settings import values
from provisioner.settings.declared import Declared
from provisioner.settings.model import Layer, Settings, load_settings, project_torch
from provisioner.settings.toml import read_toml
from provisioner.settings.unpacked import torch_among


def settings_of(chosen: Chosen) -> Settings:
    return replace(
        load_settings(chosen.overrides, Path(chosen.folder), follow=False), cuda_required=chosen.cuda_required
    )


def choose(
    spec: BuildSpec,
    compiles_cuda: bool | None,
    resolve: Callable[[Settings, Reporter], Choice],
    reporter: Reporter,
) -> Chosen:
    cuda_required = bool(cuda_sources(Path.cwd())) if compiles_cuda is None else compiles_cuda
    uvs_project = None if spec.line else uv.project_at_work()
    site = uv.site_of(uvs_project) if uvs_project else None
    installed = torch_among([str(site)] if site else spec.sites or _visible_sites())
    document = read_toml(pyproject) if (pyproject := Path("pyproject.toml")).is_file() else {}

    def with_overrides(overrides: dict[str, str]) -> Settings:
        return replace(load_settings(overrides, follow=False), cuda_required=cuda_required)

    own = with_overrides({})
    offered.require("Building extensions", own.platform or host_platform())
    beside_torch = own.runtime == "torch"
    is_open = own.comes_from("torch", Layer.DEFAULT) and not own.is_given
    declared, file = _project_torch(spec, own, uvs_project) if is_open else (Declared(), None)
    # By now uv.lock has the torch that uv is about to install, in place of the one that is there.
    coming = declared.locked if uvs_project and beside_torch else None
    # So does pip replace one that the project's own requirement rules out.
    is_going = (
        installed
        and not spec.line
        and not values.allows(declared.to_run, installed.identity.version, is_there=True)
    )
    is_followed = installed and beside_torch and not own.is_given and not coming and not is_going
    followed = _following(installed.identity, own, reporter) if installed and is_followed else {}
    is_declared = bool((coming or declared.specifier) and not followed and not own.lock_path.exists())
    if is_declared and (coming or declared.is_from_lock or declared.flavour):
        followed = {"torch": f"=={coming}" if coming else declared.specifier}
        is_from_uv = beside_torch and (coming or declared.is_from_lock)
        flavour_name = declared.installs if is_from_uv else declared.flavour
        if flavour_name and own.comes_from("flavour", Layer.DEFAULT):
            followed["flavour"] = flavour_name
    elif coming and (lock := project_lock(own)):
        followed = _in_lock(coming, lock, own)
    for remark in () if coming else declared.remarks:
        reporter.note(remark)
    # The build cannot see the environment that `installed` means, so that torch is named by its folder.
    its_files = {"torch": "latest", "archive": str(installed.path)} if installed else {}
    if own.installed and not own.archive:
        followed = its_files
    overrides = {
        "profile": "build" if beside_torch else "lean" if own.profile == "lean" else "full",
        **followed,
    }
    settings, plan = with_overrides(overrides), None
    if spec.stage != "sdist":
        try:
            choice = resolve(settings, reporter)
        except Unavailable:
            if not (is_followed and followed) or is_declared or project_lock(own):
                raise
            # A nightly that upstream has deleted, or a build of the user's own.
            overrides |= its_files
            settings = with_overrides(overrides)
            choice = resolve(settings, reporter)
        is_guess = beside_torch and not (settings.torch or settings.is_given or project_lock(settings))
        if is_declared and not followed and not values.allows(declared.specifier, choice.plan.version):
            overrides["torch"] = declared.specifier
            settings = with_overrides(overrides)
            choice = replace(resolve(settings, reporter), source=f"the project's torch{declared.specifier}")
        plan, version, flavour = choice.plan.to_json(), choice.plan.version, choice.plan.flavour
        why = (
            f"the installed torch {installed.identity}"
            if installed and followed and (is_followed or own.installed)
            else choice.source
        )
        why = "uv.lock" if coming and is_declared else str(file) if is_declared and followed else why
        why = why if own.comes_from("torch", Layer.DEFAULT) else spec.origin or own.origin("torch").shown
        runtime = "pip's torch" if beside_torch else "the cache"
        reporter.note(f"building for torch {choice.plan} (from {why}), to run against {runtime}")
        if is_guess and "==" not in declared.specifier:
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
    supported = releases.architectures(version, flavour, host_platform()) if flavour.is_cuda else []
    table = document.get("project", {"dynamic": ["version", "dependencies"]})
    return Chosen(
        version,
        str(flavour),
        plan,
        str(Path.cwd()),
        overrides,
        cuda_required,
        own.runtime,
        own.origin("local_label").shown if own.local_label else None,
        settings.flavour is not None or own.lock_path.exists(),
        own.arch,
        full_version(version, flavour, host_platform()),
        [10 * major + minor for major, minor in supported],
        str(installed.path.parent) if installed else str(site) if site else None,
        {key: table.get(key) for key in ("version", "dependencies") if key not in table.get("dynamic", ())},
    )


def _project_torch(
    spec: BuildSpec, settings: Settings, uvs_project: Path | None
) -> tuple[Declared, Path | None]:
    """The uv.lock of a source that was fetched, or that uv builds for another's sake, is its authors' affair."""
    here = Path.cwd()
    is_fetched = (here / "PKG-INFO").exists() or bool(spec.workspace and here.is_relative_to(spec.workspace))
    if uvs_project and (uvs := project_torch(replace(settings, start=uvs_project)))[0].locked:
        return uvs
    if not (here / "pyproject.toml").is_file():
        return Declared(), None
    return project_torch(settings, with_uv_lock=not (is_fetched or (uv.is_building() and not spec.line)))


def _in_lock(coming: str, lock: Lock, settings: Settings) -> dict[str, str]:
    """Our lock decides, but a module for another minor version could not be imported."""
    versions = [
        plan.version
        for plan in lock.plans
        if release_numbers(plan.version)[:2] == release_numbers(coming)[:2]
    ]
    if not versions:
        raise ProvisionError(
            f"uv is about to install torch {coming}, and {settings.lock_path} has only other versions.",
            "Run `provision lock --upgrade` once uv.lock has it: `uv add --no-sync` writes that.",
        )
    return {"torch": f"=={coming if coming in versions else versions[-1]}"}


def _visible_sites() -> list[str]:
    """Where the environment that pip or uv installs into keeps its packages."""
    # pip's isolation hides it from sys.path, but not from sysconfig.
    visible = [*map(str, sys.path), sysconfig.get_path("platlib"), sysconfig.get_path("purelib")]
    return [*visible, *uv.likely_sites()] if uv.is_building() else visible


def _following(installed: Identity, settings: Settings, reporter: Reporter) -> dict[str, str]:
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
