"""Ask the sources for a build, and complete it to a Plan."""

from __future__ import annotations

import re
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.version import Version

from provisioner.errors import ProvisionError, UsageError
from provisioner.plan import Artifact, Plan
from provisioner.resolve import releases
from provisioner.resolve.choose import Chooser, Pick
from provisioner.resolve.pins import Companions, PinResolver, flavour_of_pins
from provisioner.resolve.survey import Survey, impossible
from provisioner.resolve.want import Choice, Want
from provisioner.settings import values
from provisioner.sources.builds import BuildReader
from provisioner.sources.catalog import Catalog, archive_link
from provisioner.sources.offers import Offer, wheel_offers
from provisioner.urls import shown


class Resolver:
    """Also the Shelf that choosing looks at."""

    def __init__(self, want: Want, catalog: Catalog, reader: BuildReader) -> None:
        self._want, self._catalog, self._reader = want, catalog, reader
        self._chooser = Chooser(want, self)
        self._may_guess = values.exact_version(want.specifier) is None

    def resolve(self) -> Choice:
        want = self._want
        pick = self._given_archive(want.settings.archive) if want.settings.archive else self._chooser.choose()
        if pick is None:
            raise impossible(want, self._chooser, self.survey(), self._catalog.site.failure)
        cuda = pick.cut_from or pick.flavour
        companions = Companions()
        if cuda != "cpu" and (requirements := self._requirements(pick.offer, cuda)) is not None:
            pins = PinResolver(self._catalog, self._reader, cuda, want.platform)
            companions = pins.companions(requirements, for_compiling=not pick.cut_from)
        torch = self._catalog.take(pick.offer)
        plan = Plan(
            torch.version, pick.flavour, want.platform, torch, cut_from=pick.cut_from, **vars(companions)
        )
        return Choice(plan, pick.offer.source, (*self._host_reasons(), *self._chooser.reasons))

    def survey(self) -> Survey:
        self._may_guess = True
        return Survey(self._want, self._chooser, self._catalog)

    def found(self) -> list[Offer]:
        return self._catalog.found("torch")

    def indexed(self) -> list[Offer]:
        return self._catalog.indexed("torch")

    def site_wheels(self, flavour: str) -> list[Offer]:
        return self._catalog.site.wheels(flavour)

    def zip(self, version: str, flavour: str) -> Offer | None:
        return self._catalog.zip(version, flavour, self._want.platform)

    def flavour_of(self, wheel: Offer) -> str | None:
        platform, version = self._want.platform, wheel.artifact.version
        if platform.startswith("macos"):
            return "cpu"
        # A metadata file is a thirtieth of the wheel's directory; the wheel that is chosen is still read.
        if not wheel.link.has_metadata and (build := self._reader.cheaply(wheel)):
            return build.flavour
        if flavour := flavour_of_pins(self._reader.requirements(wheel) or (), platform):
            return flavour
        if build := self._reader.cheaply(wheel):
            return build.flavour
        # The server ignores ranges. Rather than download a wheel of every release, trust the table.
        is_large = (wheel.link.size or 1e9) > 300e6
        if self._may_guess and is_large and platform == "linux-x86_64" and releases.is_tabulated(version):
            return releases.usual_index_flavour(version)
        return self._reader.read(wheel).flavour

    def _requirements(self, offer: Offer, flavour: str) -> tuple[Requirement, ...] | None:
        """The pins of the build. A zip has none, and takes those of the same build's wheel."""
        wheel = (
            offer if offer.artifact.name == "torch" else self._wheel_of_build(offer.artifact.version, flavour)
        )
        if wheel is None:
            return None
        build = self._reader.cheaply(wheel) if wheel is offer else None
        if build is None and (requirements := self._reader.requirements(wheel)) is not None:
            return requirements
        build = build or self._reader.read(wheel)
        if build.flavour != flavour:
            raise ProvisionError(
                f"{wheel.artifact.filename} is offered as {flavour}, but it is a {build.flavour} build.",
                f"Remove it from {wheel.source}, or name it with --archive.",
            )
        return build.requires

    def _wheel_of_build(self, version: str, flavour: str) -> Offer | None:
        self._may_guess = True
        for source in (self.found, self.indexed, lambda: self.site_wheels(flavour)):
            if wheel := self._chooser.builds_among(source(), version).get(flavour):
                return wheel
        return None

    def _given_archive(self, url: str) -> Pick:
        want, link = self._want, archive_link(url)
        artifact = Artifact("libtorch", "0", link.filename, "archive", sha256=link.sha256)
        offer = Offer(artifact, link, Version("0"), "--archive")
        build = self._reader.read(offer)
        named = wheel_offers([link], "torch", "archive", "--archive")
        flavour, problem = build.flavour or "", None
        if not re.fullmatch(r"cpu|cu\d{3}", flavour) or Version(build.version).major < 2:
            problem = "is not a cpu or CUDA build of torch 2.0 or newer"
        elif want.specifier and not values.allows(want.specifier, build.version):
            problem = f"holds torch {build.version}, and the settings ask for {want.specifier}"
        elif want.settings.flavour not in ("auto", "cpu", flavour):
            problem = f"holds a {flavour} build, and the settings ask for {want.settings.flavour}"
        elif build.is_macos != want.platform.startswith("macos") or (
            named and not named[0].runs_on(want.platform)
        ):
            problem = f"is not for {want.platform}"
        if problem:
            raise UsageError(f"{shown(url)} {problem}.", "Name another archive, or change that setting.")

        artifact = replace(artifact, name="torch" if build.is_wheel else "libtorch", version=build.version)
        offer = replace(offer, artifact=artifact)
        if want.settings.flavour == "cpu" and flavour != "cpu":
            return Pick(offer, "cpu", cut_from=flavour)
        return Pick(offer, flavour)

    def _host_reasons(self) -> list[str]:
        want = self._want
        if want.settings.flavour != "auto" or want.settings.archive:
            return []
        graphics = want.graphics
        if graphics.gpus:
            return [
                f"auto: driver {graphics.driver} with {', '.join(dict.fromkeys(map(str, graphics.gpus)))}"
            ]
        outcome = "CUDA is required, so the index's own CUDA build" if want.cuda_required else "so cpu"
        return [f"auto: {graphics.trouble or 'no NVIDIA GPU'}, {outcome}"]
