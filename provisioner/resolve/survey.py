"""Which builds exist: for `provision list`, and to say what is nearest when a request cannot be met."""

from __future__ import annotations

from packaging.version import Version

from provisioner.errors import ProvisionError, Unavailable
from provisioner.plan import release_numbers
from provisioner.resolve import releases
from provisioner.resolve.choose import Chooser
from provisioner.resolve.want import Want, no_usable_flavour
from provisioner.settings import values
from provisioner.sources.catalog import Catalog


class Survey:
    def __init__(self, want: Want, chooser: Chooser, catalog: Catalog) -> None:
        self._want, self._chooser, self._catalog = want, chooser, catalog
        self._wheels = chooser.index_wheels()
        flavours = ["cpu", *(values.KNOWN_FLAVOURS if want.platform.startswith("linux") else ())]
        for flavour in dict.fromkeys([*flavours, want.settings.flavour.replace("auto", "cpu")]):
            self._wheels += chooser.site_wheels(flavour)
        versions = {wheel.artifact.version for wheel in chooser.usable(self._wheels)}
        self.versions = sorted(versions, key=Version, reverse=True)

    def builds(self, versions: list[str]) -> dict[str, dict[str, str]]:
        """For each version, its flavours and where each comes from."""
        return dict(zip(versions, self._catalog.in_parallel(self._builds_of, versions), strict=True))

    def _builds_of(self, version: str) -> dict[str, str]:
        builds: dict[str, str] = {}
        for origin in ("pytorch", "index"):
            wheels = [wheel for wheel in self._wheels if wheel.artifact.origin == origin]
            found = self._chooser.builds_among(wheels, version)
            builds |= {flavour: wheel.source for flavour, wheel in found.items()}
            if origin == "index" and found:
                builds.setdefault("cpu", "a cut of the CUDA wheel")
        return dict(sorted(builds.items()))

    def nearest(self) -> dict[str, dict[str, str]]:
        want = self._want
        asked = (
            (*release_numbers(want.specifier.lstrip("<>=~!")), 0, 0, 0)[:3] if want.specifier else (99, 0, 0)
        )

        def distance(version: str) -> tuple[int, ...]:
            major, minor, patch = (*release_numbers(version), 0, 0)[:3]
            return abs(100 * (asked[0] - major) + asked[1] - minor), abs(asked[2] - patch)

        by_distance = sorted(self.versions, key=distance)
        labelled = {wheel.artifact.version for wheel in self._wheels if wheel.version.local == want.flavour}
        with_flavour = [
            version
            for version in by_distance
            if version in labelled or releases.usual_index_flavour(version) == want.flavour
        ]
        return self.builds(sorted({*by_distance[:3], *with_flavour[:1]}, key=Version, reverse=True))


def impossible(want: Want, chooser: Chooser, survey: Survey, site_failure: str | None) -> ProvisionError:
    if chooser.unusable:
        site = [f"PyTorch's site could not be asked. {site_failure}"] if site_failure else []
        return no_usable_flavour([*chooser.unusable, *site])
    where = "in the cache or a local folder, and --offline allows no network"
    lines = [f"There is no {want} {where if want.settings.offline else 'in the sources in reach'}."]
    if want.flavour not in ("auto", "cpu", *values.KNOWN_FLAVOURS):
        lines[0] += values.did_you_mean(want.flavour, values.KNOWN_FLAVOURS)
    if want.flavour != "cpu" and want.platform.startswith("macos"):
        lines.append("  macOS has cpu builds only")
    lines += [f"  {reason}" for reason in chooser.reasons[:4]]
    if site_failure:
        lines.append(f"  PyTorch's site may have it, but could not be asked. {site_failure}")
    elif want.settings.source != "auto":
        lines.append(f"  --source {want.settings.source} rules out the other sources")
    nearest = {version: builds for version, builds in survey.nearest().items() if builds}
    if nearest:
        lines.append("The nearest builds are:")
        lines += [f"  {version}: {', '.join(builds)}" for version, builds in nearest.items()]
        return Unavailable("\n".join(lines), "Ask for one of these, or see them all with `provision list`.")
    if want.settings.offline:
        return Unavailable("\n".join(lines), "Run once without --offline, or `provision cache warm`.")
    return Unavailable("\n".join(lines), "Check --index-url, --pytorch-url and --platform.")
