"""Deliver archives' files, several archives at once, each into a folder of its own."""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from provisioner.assemble.backlog import BUDGET_BYTES, Backlog
from provisioner.assemble.conda import unpack_conda
from provisioner.assemble.donors import Donors
from provisioner.assemble.layouts import Layout
from provisioner.assemble.unpack import unpack
from provisioner.plan import Artifact, Plan
from provisioner.run import Run
from provisioner.store.manifest import Contents
from provisioner.store.writer import require_space
from provisioner.transfer.archive import Archive, check_every_member, use_archive
from provisioner.transfer.download import SEGMENT_BYTES
from provisioner.transfer.files import NoRanges, wrong_digest
from provisioner.urls import is_local

# Torch's and NVIDIA's wheels unpack to about this many times their size.
_EXPANSION = 1.5


class Selection(NamedTuple):
    wanted: Callable[[str], bool]
    # So little of the archive that it is worth reading by ranges.
    is_small: bool


EVERYTHING = Selection(lambda path: True, is_small=False)


@dataclass(frozen=True)
class Delivery:
    artifact: Artifact
    folder: Path
    contents: Contents


class Supplier:
    def __init__(self, run: Run, plan: Plan, scratch: Path, donors: Path) -> None:
        self._run, self._plan, self._scratch = run, plan, scratch
        self._donors = Donors(donors, scratch)
        self._archives = ThreadPoolExecutor(32, "archive")
        # More than the cores, since a writer also waits for the disk and the GIL.
        self._writers = ThreadPoolExecutor(min((os.cpu_count() or 1) + 2, 8), "unpack")
        self._orders: dict[tuple[Artifact, Selection], Future[Delivery]] = {}
        self._backlog = Backlog()
        self._sizes: dict[Artifact, int] = {}
        self._numbers = itertools.count()

    def __enter__(self) -> Supplier:
        return self

    def __exit__(self, *_: object) -> None:
        """End the deliveries that nobody waited for, before their folders are removed."""
        if not all(order.done() for order in self._orders.values()):
            self._run.http.stop()
        self._archives.shutdown(cancel_futures=True)
        self._writers.shutdown()
        self._run.http.resume()

    def measure(self, artifacts: list[Artifact]) -> dict[Artifact, int]:
        """The sizes of those that no other tree has. An HTML index gives none, so their servers are asked."""

        def size_of(artifact: Artifact) -> int:
            with suppress(NoRanges):
                if artifact.size is None:
                    file = self._run.open(artifact, self._plan)
                    file.fetch([], or_whole=False)
                    return file.size()
            return artifact.size or 0

        lacking = [artifact for artifact in artifacts if not self._donors.has(artifact, EVERYTHING.wanted)]
        self._sizes = dict(zip(lacking, self._run.http.in_parallel(size_of, lacking), strict=True))
        return self._sizes

    def require_space_for(self, sizes: dict[Artifact, int]) -> None:
        unpacked = sum(sizes.values()) * _EXPANSION
        remote = [
            artifact for artifact in sizes if not is_local(self._run.catalog.locate(artifact, self._plan))
        ]
        packed = min(sum(sizes[artifact] for artifact in remote), max([BUDGET_BYTES, *sizes.values()]))
        needed = unpacked + packed - sum(map(self._run.downloads.bytes_here, remote))
        require_space(self._scratch, int(needed), f"Provisioning {self._plan}")

    def order(self, artifact: Artifact, layout: Layout, selection: Selection) -> Future[Delivery]:
        if (artifact, selection) not in self._orders:
            self._orders[artifact, selection] = self._archives.submit(
                self._deliver, artifact, layout, selection
            )
        return self._orders[artifact, selection]

    def has_ordered(self, artifact: Artifact, selection: Selection) -> bool:
        return (artifact, selection) in self._orders

    def _deliver(self, artifact: Artifact, layout: Layout, selection: Selection) -> Delivery:
        folder = self._scratch / f"delivery-{next(self._numbers)}"
        folder.mkdir()
        if contents := self._donors.give(artifact, selection.wanted, folder):
            self._run.reporter.detail(f"Took the files of {artifact.filename} from the cache")
            return Delivery(artifact, folder, contents)
        size = 0 if selection.is_small else self._sizes.get(artifact, 0)
        with self._backlog.holding(size) if size > SEGMENT_BYTES else nullcontext():
            self._run.http.check_running()
            return Delivery(artifact, folder, self._from_archive(artifact, layout, selection, folder))

    def _from_archive(
        self, artifact: Artifact, layout: Layout, selection: Selection, folder: Path
    ) -> Contents:
        file = self._run.open(artifact, self._plan)

        def write_out(archive: Archive) -> Contents:
            shutil.rmtree(folder)  # A first attempt, from ranges, may have left files.
            folder.mkdir()
            if artifact.size not in (None, file.size()) and file.sha256 is None:
                raise archive.damaged("it does not have the size that was pinned")
            if artifact.record_sha256 not in (None, archive.record_sha256):
                subject = f"The RECORD of {artifact.filename}"
                raise wrong_digest(subject, artifact.record_sha256 or "", archive.record_sha256 or "(none)")
            places = layout(archive, artifact.name)
            return unpack(
                archive, places, selection.wanted, folder, self._writers, self._run.http.check_running
            )

        if artifact.origin == "conda":
            file.complete(artifact.sha256, check_every_member)
            contents = unpack_conda(file.path, artifact, folder)
        else:
            in_part = selection.is_small and artifact.is_wheel and artifact.sha256 is not None
            contents = use_archive(file, artifact.sha256, write_out, in_part=in_part)
        contents.sha256 = artifact.sha256 or file.sha256
        if selection is EVERYTHING:
            # An archive that is deleted this soon is seldom written to the disk at all.
            self._donors.offer(artifact, contents, folder)
            self._run.downloads.discard(file)
        return contents


def collect(orders: Iterable[Future[Delivery]]) -> list[Delivery]:
    """In the order given, but failing as soon as any one does."""
    orders = list(orders)
    for order in wait(orders, return_when=FIRST_EXCEPTION).done:
        order.result()
    return [order.result() for order in orders]
