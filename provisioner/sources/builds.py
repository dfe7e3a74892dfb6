"""What an archive says about itself, read with as few bytes as its server allows."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass

from packaging.metadata import parse_email
from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from provisioner import limits
from provisioner.errors import ProvisionError
from provisioner.plan import Artifact
from provisioner.sources.memo import Memo
from provisioner.sources.offers import Offer
from provisioner.transfer.archive import Archive, use_archive
from provisioner.transfer.downloads import Downloads
from provisioner.transfer.files import NoRanges
from provisioner.transfer.http import Http, Refused
from provisioner.urls import is_local, shown


@dataclass(frozen=True)
class Build:
    version: str
    # "cpu", "cu128", or a label that we do not support, such as "rocm". None if it is not torch.
    flavour: str | None
    requires: tuple[Requirement, ...] = ()
    is_wheel: bool = True
    is_macos: bool = False


def zip_top(archive: Archive) -> str | None:
    """The folder, with its slash, in which a libtorch zip has lib/ and include/."""
    pattern = re.compile(r"((?:[^/]+/)*)lib/libtorch(_cpu)?\.(so|dylib)")
    tops = (found[1] for name in archive.members if "libtorch" in name and (found := pattern.fullmatch(name)))
    return min(tops, key=len, default=None)


def is_torch_wheel(archive: Archive) -> bool:
    return "torch/version.py" in archive.members


class BuildReader:
    def __init__(self, http: Http, downloads: Downloads) -> None:
        self._http, self._downloads = http, downloads
        self.may_download = True
        self._in_part = Memo(self._read_in_part)
        self._metadata = Memo(self._read_metadata)

    def cheaply(self, offer: Offer) -> Build | None:
        """None if the server would send the whole archive."""
        return self._in_part(offer)

    def read(self, offer: Offer) -> Build:
        if build := self.cheaply(offer):
            return build
        if not self.may_download:
            raise ProvisionError(
                f"{shown(offer.link.url)} would have to be downloaded to be planned: its server ignores ranges.",
                "Run without --dry-run.",
            )
        return self._describe(offer.artifact, offer.link.url, in_part=False)

    def requirements(self, offer: Offer) -> tuple[Requirement, ...] | None:
        """A wheel's Requires-Dist, if that can be had without downloading it."""
        if offer.link.has_metadata and (requires := self._metadata(offer)) is not None:
            return requires
        build = self.cheaply(offer)
        return build.requires if build else self._metadata(offer)  # Mirrors may serve it unadvertised.

    def _read_in_part(self, offer: Offer) -> Build | None:
        try:
            return self._describe(offer.artifact, offer.link.url, in_part=True)
        except NoRanges:
            return None

    def _describe(self, artifact: Artifact, url: str, *, in_part: bool) -> Build:
        file = self._downloads.open(artifact, url)
        return use_archive(file, artifact.sha256, _describe, in_part=in_part, or_whole=False)

    def _read_metadata(self, offer: Offer) -> tuple[Requirement, ...] | None:
        if is_local(offer.link.url) or "?" in offer.link.url:
            return None
        try:
            page = self._http.document(offer.link.url.partition("#")[0] + ".metadata", limits.METADATA_BYTES)
        except Refused:
            return None
        if page is None or not page.data.startswith(b"Metadata-Version"):
            return None
        is_intact = offer.link.metadata_sha256 in (None, hashlib.sha256(page.data).hexdigest())
        return _requirements(page.data) if is_intact else None


def _describe(archive: Archive) -> Build:
    is_macos = any(name.endswith("/libtorch_cpu.dylib") for name in archive.members)
    metadata = archive.dist_info("METADATA")
    requires = _requirements(archive.read(metadata)) if metadata else ()
    if is_torch_wheel(archive):
        text = archive.read(archive.members["torch/version.py"]).decode(errors="replace")
        fields = dict(re.findall(r"""(?m)^(\w+)(?::[^=\n]*)? *= *['"]([^'"\n]*)""", text))
        version, flavour = _split(archive, fields.get("__version__", ""))
        if cuda := re.match(r"(\d\d)\.(\d)", fields.get("cuda", "")):
            flavour = f"cu{cuda[1]}{cuda[2]}"
        elif other := {"hip", "rocm", "xpu"} & fields.keys():
            flavour = min(other)
        return Build(version, flavour or "cpu", requires, True, is_macos)
    if metadata:
        return Build("0", None, requires)
    top = zip_top(archive)
    if top is None or f"{top}build-version" not in archive.members:
        raise archive.damaged("it is neither a torch wheel nor a libtorch zip with lib/ and build-version")
    text = archive.read(archive.members[f"{top}build-version"]).decode("utf-8-sig", errors="replace")
    version, flavour = _split(archive, text)
    return Build(version, flavour or "cpu", (), False, is_macos)


def _split(archive: Archive, text: str) -> tuple[str, str | None]:
    try:
        version = Version(text)
    except InvalidVersion:
        raise archive.damaged(f"it gives its version as {text[:80]!r}") from None
    flavour = re.match(r"cpu|cu\d{3}|rocm|xpu", version.local or "")
    return version.public, flavour[0] if flavour else None


def _requirements(metadata: bytes) -> tuple[Requirement, ...]:
    requirements = []
    for line in parse_email(metadata)[0].get("requires_dist", ()):
        try:
            requirements.append(Requirement(line))
        except (InvalidRequirement, RecursionError):
            continue  # If it was a pin, the walk will name the library that has none.
    return tuple(requirements)
