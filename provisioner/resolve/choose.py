"""Choose one libtorch archive from what the sources offer, with a reason for each that is passed over."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from packaging.version import Version

from provisioner.resolve import releases
from provisioner.resolve.want import Want
from provisioner.settings import values
from provisioner.sources.offers import Offer, preferred


class Shelf(Protocol):
    """The sources, as choosing sees them. A source is contacted only when it is asked."""

    def found(self) -> list[Offer]: ...
    def indexed(self) -> list[Offer]: ...
    def site_wheels(self, flavour: str) -> list[Offer]: ...
    def zip(self, version: str, flavour: str) -> Offer | None: ...
    def flavour_of(self, wheel: Offer) -> str | None: ...


@dataclass(frozen=True)
class Pick:
    offer: Offer
    flavour: str
    cut_from: str | None = None


class Chooser:
    def __init__(self, want: Want, shelf: Shelf) -> None:
        self._want, self._shelf = want, shelf
        self._exact = values.exact_version(want.specifier)
        self._source = want.settings.source
        self.reasons: list[str] = []
        # Why CUDA flavours that may exist do not suit this host.
        self.unusable: list[str] = []

    def choose(self) -> Pick | None:
        found = self._shelf.found() if self._allows("index") else []
        if not self._want.settings.upgrade or self._exact:
            for version in self._versions(found):
                wheels = self.builds_among(found, version)
                for flavour in self._flavours(version, wheels):
                    if flavour in wheels:
                        return Pick(wheels[flavour], flavour)
        for version in self._candidate_versions():
            if pick := self._build_of(version):
                return pick
        return None

    def index_wheels(self) -> list[Offer]:
        return [*self._shelf.found(), *self._shelf.indexed()] if self._allows("index") else []

    def site_wheels(self, flavour: str) -> list[Offer]:
        return self._shelf.site_wheels(flavour) if self._allows("pytorch") or self._allows("zip") else []

    def usable(self, wheels: Iterable[Offer]) -> list[Offer]:
        return [
            wheel
            for wheel in wheels
            if wheel.runs_on(self._want.platform)
            and wheel.version.major >= 2
            and (self._exact or not wheel.link.yanked)
        ]

    def builds_among(self, wheels: Iterable[Offer], version: str) -> dict[str, Offer]:
        """By flavour, the wheel that stands for each build of this version."""
        by_label: dict[str | None, list[Offer]] = {}
        for wheel in self.usable(wheels):
            if Version(wheel.artifact.version) == Version(version):
                by_label.setdefault(wheel.version.local, []).append(wheel)
        builds: dict[str, list[Offer]] = {}
        for label, group in by_label.items():
            wheel = preferred(group)
            flavour = label if label and re.fullmatch(r"cpu|cu\d{3}|(rocm|xpu).*", label) else None
            flavour = flavour or self._shelf.flavour_of(wheel)
            if flavour and re.fullmatch(r"cpu|cu\d{3}", flavour):
                builds.setdefault(flavour, []).append(wheel)
        return {flavour: preferred(group) for flavour, group in builds.items()}

    def _allows(self, source: str) -> bool:
        return self._source in ("auto", source)

    def _versions(self, wheels: Iterable[Offer]) -> list[str]:
        versions = {wheel.artifact.version for wheel in self.usable(wheels)}
        allowed = (version for version in versions if values.allows(self._want.specifier, version))
        return sorted(allowed, key=Version, reverse=True)

    def _candidate_versions(self) -> list[str]:
        if self._exact:
            return [self._exact]
        wheels = self.index_wheels()
        flavours = [self._want.flavour]
        if self._want.flavour == "auto":
            # Without a GPU, `auto` means the index's own CUDA build.
            flavours = [] if wheels and not self._want.graphics.gpus else list(values.KNOWN_FLAVOURS)
        wheels += [wheel for flavour in flavours for wheel in self.site_wheels(flavour)]
        # Zips are listed nowhere, so the wheels say which versions to try.
        return self._versions(wheels or (self._shelf.indexed() if self._source == "zip" else []))

    def _flavours(self, version: str, on_index: Iterable[str]) -> Iterator[str]:
        """The flavours that would do, best first."""
        want = self._want
        cuda = {flavour for flavour in on_index if flavour != "cpu"}
        if want.flavour != "auto":
            yield want.flavour
        elif not want.graphics.gpus:
            yield from sorted(cuda, reverse=True) or [releases.usual_index_flavour(version)]
        else:
            usual = cuda | set(releases.usual_flavours(version))
            for flavour in sorted(usual | set(values.KNOWN_FLAVOURS), reverse=True):
                reason = releases.why_unusable(version, flavour, want.platform, want.graphics)
                if reason is None:
                    yield flavour
                elif flavour in usual:
                    self.unusable.append(reason)
                    self._reject(f"{version}: {reason}")

    def _build_of(self, version: str) -> Pick | None:
        on_index = self.builds_among(self.index_wheels(), version)
        for flavour in self._flavours(version, on_index):
            if offer := on_index.get(flavour) or self._from_site(version, flavour):
                return Pick(offer, flavour)
            if flavour == "cpu" and on_index:
                cuda = min(on_index, key=lambda flavour: (on_index[flavour].version.local or "", flavour))
                self._reject(
                    f"{version}: no source in reach has a cpu build, so one is cut from the {cuda} wheel"
                )
                return Pick(on_index[cuda], "cpu", cut_from=cuda)
            if self._want.flavour != "auto" or flavour in releases.usual_flavours(version):
                has = f"; the index has {', '.join(on_index)}" if on_index else ""
                self._reject(f"{version}: no source in reach has {flavour}{has}")
        return None

    def _from_site(self, version: str, flavour: str) -> Offer | None:
        if self._allows("pytorch"):
            wheel = self.builds_among(self._shelf.site_wheels(flavour), version).get(flavour)
            if wheel:
                return wheel
        # Each guess at a zip costs a request, so `auto` tries only the likely ones.
        is_likely = self._want.flavour != "auto" or flavour in releases.usual_flavours(version)
        return self._shelf.zip(version, flavour) if self._allows("zip") and is_likely else None

    def _reject(self, reason: str) -> None:
        if reason not in self.reasons:
            self.reasons.append(reason)
