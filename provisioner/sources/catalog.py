"""All sources of one run: what they offer, and where a planned file can be had."""

from __future__ import annotations

import re
from collections.abc import Iterator
from urllib.parse import quote

from provisioner.errors import Unavailable
from provisioner.model.flavour import Flavour
from provisioner.model.plan import Artifact, Plan
from provisioner.model.platform import Platform
from provisioner.report import Reporter
from provisioner.settings.model import Settings
from provisioner.sources.builds import BuildReader
from provisioner.sources.memo import Memo
from provisioner.sources.offers import Link, Offer, wheel_offers
from provisioner.sources.pages import default_index, digest_in, join, read_links
from provisioner.sources.pytorch import PytorchSite, zip_name, zip_offer
from provisioner.transfer.files import wrong_digest
from provisioner.transfer.http import OFFLINE_STEP, Http
from provisioner.transfer.workers import Workers
from provisioner.urls import file_name, is_local, shown


def archive_link(url: str) -> Link:
    """The link for --archive. A browser's "libtorch (1).zip" gets a name that a lock can hold."""
    filename = re.sub(r"[^A-Za-z0-9._+-]", "_", file_name(url))[-200:].lstrip("._+-") or "libtorch.zip"
    return Link(filename, url, sha256=digest_in(url))


class Catalog:
    def __init__(
        self, settings: Settings, http: Http, reader: BuildReader, workers: Workers, reporter: Reporter
    ) -> None:
        self._settings, self._installers, self._http, self._reporter = (
            settings,
            settings.installers,
            http,
            reporter,
        )
        self.reader, self.workers = reader, workers
        essential = settings.source in ("pytorch", "zip")
        self.site = PytorchSite(settings.pytorch_url, http, reporter, essential=essential)
        self._flat_links = Memo(self._read_flat)
        self._index_links = Memo(self._read_index)
        self._chosen: dict[str, str] = {}

    @property
    def downloaded_bytes(self) -> int:
        return self._http.received

    def found(self, project: str) -> list[Offer]:
        """The project's wheels in find-links."""
        return wheel_offers(self._find_links(), project, "index", "find-links")

    def indexed(self, project: str) -> list[Offer]:
        return wheel_offers(self.index_links(project), project, "index", "the package index")

    def index_links(self, project: str) -> list[Link]:
        return [link for index in self._indexes() for link in self._index_links(join(index, f"{project}/"))]

    def all_links(self, project: str) -> list[Link]:
        return [*self._find_links(), *self.index_links(project)]

    def zip(self, version: str, flavour: Flavour, platform: Platform) -> Offer | None:
        filename = zip_name(version, flavour, platform)
        for link in self._find_links():
            if link.filename == filename:
                return zip_offer(link, version, "find-links")
        return self.site.zip(version, flavour, platform)

    def take(self, offer: Offer) -> Artifact:
        """Note where a chosen file is, so that it need not be looked for again."""
        self._chosen[offer.artifact.filename] = offer.link.url
        return offer.artifact

    def locate(self, artifact: Artifact, plan: Plan) -> str:
        if artifact.filename in self._chosen:
            return self._chosen[artifact.filename]
        replaced = None
        for link in self._places(artifact, plan):
            if link.filename == artifact.filename:
                if not link.sha256 or artifact.sha256 in (None, link.sha256):
                    return link.url
                replaced = link
        if replaced and replaced.sha256 and artifact.sha256:
            raise wrong_digest(shown(replaced.url), artifact.sha256, replaced.sha256)
        if self._http.offline:
            raise Unavailable(
                f"{artifact.filename} is not in the cache, and --offline allows no network.", OFFLINE_STEP
            )
        raise Unavailable(
            f"{artifact.filename} is in no source that could be asked. {self.site.failure or ''}".rstrip(),
            "Name a source that has it with --find-links, --index-url or --archive, or choose again with "
            "--upgrade (for a lock: `provision lock --upgrade`).",
        )

    def _places(self, artifact: Artifact, plan: Plan) -> Iterator[Link]:
        """Lazily, so that a later source is not contacted when an earlier one has the file."""
        if self._settings.archive:
            yield archive_link(self._settings.archive)
        yield from self._find_links()
        site_allowed = artifact == plan.torch and self._settings.source != "index"
        if artifact.origin == "conda":
            yield from self._reachable(Link(artifact.filename, self._conda_url(artifact, plan.platform)))
        elif artifact.origin == "zip" and site_allowed:
            yield from self._reachable(
                Link(artifact.filename, self.site.zip_url(artifact.filename, plan.flavour))
            )
        elif artifact.is_wheel:
            for on_site in (True, False) if artifact.origin == "pytorch" else (False, True):
                if not on_site:
                    yield from self.index_links(artifact.name)
                elif site_allowed:
                    yield from (offer.link for offer in self.site.wheels(plan.cut_from or plan.flavour))

    def _reachable(self, link: Link) -> Iterator[Link]:
        if is_local(link.url) or not self._http.offline:
            yield link

    def _conda_url(self, artifact: Artifact, platform: Platform) -> str:
        from rattler import Channel

        folder = "noarch" if artifact.name.endswith(f"_{platform.conda_folder}") else platform.conda_folder
        channel = self._settings.conda_url or Channel("conda-forge").base_url
        return join(channel, f"{folder}/{quote(artifact.filename)}")

    def _indexes(self) -> list[str]:
        installers = self._installers
        if self._settings.index_url:
            indexes = [self._settings.index_url]
        elif installers.no_index:
            indexes = []
        else:
            indexes = [*installers.extra_indexes, *(installers.main_indexes or [default_index()])]
        return [index for index in dict.fromkeys(indexes) if is_local(index) or not self._http.offline]

    def _find_links(self) -> list[Link]:
        places = self._settings.find_links or self._installers.find_links
        usable = (place for place in dict.fromkeys(places) if is_local(place) or not self._http.offline)
        return [link for place in usable for link in self._flat_links(place)]

    def _read_flat(self, url: str) -> list[Link]:
        links = read_links(self._http, url, flat=True)
        if links is None and self._settings.find_links:
            self._reporter.warn(f"--find-links names {shown(url)}, which does not exist.")
        return links or []

    def _read_index(self, url: str) -> list[Link]:
        return read_links(self._http, url) or []
