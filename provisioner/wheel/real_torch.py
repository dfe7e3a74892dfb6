"""The real torch of a build, for a project that needs more than the stand-in."""

from __future__ import annotations

from pathlib import Path

from provisioner.errors import ProvisionError, Unavailable
from provisioner.extension.choice import installed_in, settings_of
from provisioner.extension.spec import Chosen
from provisioner.model.plan import Plan
from provisioner.report import Reporter, human_size
from provisioner.sources.connect import connect
from provisioner.sources.offers import preferred
from provisioner.sources.pages import join
from provisioner.sources.pytorch import SITE, is_nightly
from provisioner.wheel.interpreter import Interpreter
from provisioner.wheel.pips import Pip


class RealTorch:
    """One that we install serves every project of the run."""

    def __init__(self, interpreter: Interpreter, pip: Pip, folder: Path, reporter: Reporter) -> None:
        self._interpreter, self._pip, self._folder, self._reporter = interpreter, pip, folder, reporter

    def site_for(self, chosen: Chosen, why: str) -> Path:
        """The site-packages that has it."""
        build = chosen.name
        root = self._folder / f"torch-{build}"
        for sites in (self._interpreter.sites, [str(site) for site in root.glob("lib/*/site-packages")]):
            if site := _site_with(chosen, sites):
                self._reporter.note(
                    f"{why}, so the build uses the real torch {build} in {site}. That downloads nothing."
                )
                return site
        requirement, index, size = self._offer(chosen, why)
        self._reporter.note(
            f"{why}, so the real torch {build} is installed for this run. That downloads about {human_size(size)}, "
            "less what pip has cached. To spare it, name an environment that has this torch with --python."
        )
        site = self._interpreter.make_environment(root)
        self._pip.install(root / "bin/python", [requirement], extra_index=index)
        if not _site_with(chosen, [str(site)]):
            raise ProvisionError(
                f"For {requirement}, pip installed another build than {build}.", _own_environment(build)
            )
        return site

    def _offer(self, chosen: Chosen, why: str) -> tuple[str, str | None, int]:
        """What to ask pip for, a further index that has it, and its size with NVIDIA's wheels."""
        assert chosen.plan
        plan, settings = Plan.from_json(chosen.plan), settings_of(chosen)
        version = distribution_version(chosen, [])
        requirement, index, torch = f"torch=={version}", None, plan.torch
        with connect(settings, self._reporter, planning=True) as (catalog, archives):
            if plan.torch.origin == "archive" and plan.torch.is_wheel:
                requirement = f"torch @ {catalog.locate(plan.torch, plan)}"
            elif plan.torch.origin != "index" or plan.cut_from:
                offers = [] if settings.source == "index" else catalog.site.wheels(plan.flavour, plan.version)
                offers = [offer for offer in offers if offer.version.public == plan.version]
                offers = [offer for offer in offers if offer.runs_on(plan.platform)]
                if not offers:
                    build = f"{plan.version}+{plan.flavour}"
                    raise Unavailable(
                        f"{why}, and no source has a wheel of torch {build}.", _own_environment(build)
                    )
                offer = preferred(offers)
                requirement, torch = f"torch=={offer.version}", catalog.take(offer)
                index = join(
                    settings.pytorch_url or SITE, f"whl/{'nightly/' * is_nightly(version)}{plan.flavour}/"
                )
            pinned = [] if plan.cut_from else [each for each in plan.wheels if each.name not in plan.unpinned]
            size = sum(each.size or archives.open(each, plan).size() for each in (torch, *pinned))
        return requirement, index, size


def distribution_version(chosen: Chosen, sites: list[str]) -> str:
    """As an installer knows this build. PyPI's wheels do not show their flavour, and PyTorch's own do."""
    if site := _site_with(chosen, sites):
        for folder in site.glob("torch-*.dist-info"):
            return folder.stem.partition("-")[2]
    assert chosen.plan
    plan = Plan.from_json(chosen.plan)
    if plan.torch.is_wheel and not plan.cut_from and plan.torch.filename.startswith("torch-"):
        return plan.torch.filename.split("-")[1]
    return f"{plan.version}+{plan.flavour}" if plan.platform.system.has_cuda else plan.version


def _site_with(chosen: Chosen, sites: list[str]) -> Path | None:
    installed = installed_in(sites)
    is_it = installed and (installed.identity.version, installed.identity.flavour) == (
        chosen.version,
        chosen.flavour,
    )
    return installed.site if installed and is_it else None


def _own_environment(build: str) -> str:
    return f"Install torch {build} in an environment, and name that with --python."
