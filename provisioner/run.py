"""What one run that may use the network and write to the cache has open."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from provisioner.errors import IntegrityError, Unavailable, UsageError
from provisioner.plan import Artifact, Plan
from provisioner.report import Reporter
from provisioner.resolve.resolver import Resolver
from provisioner.resolve.want import Want
from provisioner.settings.model import Settings
from provisioner.sources.builds import BuildReader
from provisioner.sources.catalog import Catalog
from provisioner.sources.installers import installer_settings
from provisioner.store.cache import Cache
from provisioner.store.writer import Writer
from provisioner.transfer.archive import check_every_member
from provisioner.transfer.downloads import Downloads
from provisioner.transfer.files import File, Keep
from provisioner.transfer.http import Http
from provisioner.urls import is_local


class Run:
    def __init__(self, settings: Settings, reporter: Reporter, writer: Writer, folder: Path) -> None:
        self.settings, self.reporter, self.writer, self.cache = settings, reporter, writer, writer.cache
        installers = installer_settings(settings.project)
        ours = (settings.index_url, settings.archive, settings.pytorch_url, settings.conda_url)
        theirs = (*installers.main_indexes, *installers.extra_indexes, *installers.find_links)
        self.http = Http(
            reporter,
            offline=settings.offline,
            timeout=settings.timeout,
            certificates=installers.certificates,
            logins=[
                url
                for url in (*ours, *(settings.find_links or ()), *theirs)
                if url and "@" in url and not is_local(url)
            ],
        )
        self.downloads = Downloads(folder, self.http, reporter)
        self.catalog = Catalog(settings, installers, self.http, reporter)
        self.reader = BuildReader(self.http, self.downloads)

    def resolver(self, want: Want) -> Resolver:
        return Resolver(want, self.catalog, self.reader)

    def open(self, artifact: Artifact, plan: Plan) -> File:
        return self.downloads.open(artifact, self.catalog.locate(artifact, plan))

    def pin(self, plan: Plan, *, download: bool = True) -> Plan:
        """Add the digests that a prefix's name rests on and that no source published."""

        def pinned(artifact: Artifact) -> Artifact:
            is_torch = artifact == plan.torch
            if artifact.sha256 and (artifact.size or not is_torch):
                return artifact
            if not is_local(self.catalog.locate(artifact, plan)) and not (is_torch and download):
                return artifact
            file = self.open(artifact, plan)
            return replace(
                artifact, sha256=artifact.sha256 or file.complete(None, check_every_member), size=file.size()
            )

        if plan.torch.sha256 and plan.torch.size and all(artifact.sha256 for artifact in plan.artifacts):
            return plan
        pins = self.http.in_parallel(pinned, plan.artifacts)
        return plan.with_artifacts(dict(zip(plan.artifacts, pins, strict=True)))


@contextmanager
def open_run(settings: Settings, reporter: Reporter, *, planning: bool = False) -> Iterator[Run]:
    """A run that is only `planning` leaves whole downloads for the one that will unpack them."""
    cache = Cache(settings.cache_dir)
    with ExitStack() as stack:
        if planning and not cache.is_writable:
            cache = Cache(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="provision-"))))
        writer = Writer(cache, reporter)
        # Without locks, two runs could not share a .part file.
        folder = writer.cache.downloads if writer.has_locks else stack.enter_context(writer.scratch())
        run = Run(settings, reporter, writer, folder)
        keep = Keep.EVERYTHING
        try:
            yield run
            keep = Keep.WHOLE_FILES if planning else Keep.UNFINISHED
        except IntegrityError:
            keep = Keep.NOTHING
            raise
        except (Unavailable, UsageError):
            keep = Keep.WHOLE_FILES
            raise
        finally:
            run.http.stop()
            run.downloads.close(keep)
            run.http.close()
