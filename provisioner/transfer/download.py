"""Download a file, or spans of it, in parallel ranges that resume across failures and runs."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, wait
from contextlib import contextmanager
from pathlib import Path

from provisioner import limits
from provisioner.errors import IntegrityError, NetworkError
from provisioner.plan import Artifact
from provisioner.report import Reporter, human_size
from provisioner.store import locks
from provisioner.store.writer import require_space
from provisioner.transfer.files import File, Keep, NoRanges, wrong_digest
from provisioner.transfer.http import Http, Refused, Reply, Transient
from provisioner.transfer.part import Part, Span, part_name, subtract
from provisioner.urls import shown

SEGMENT_BYTES = 32 << 20
# Below this, a whole file costs little more than asking for a part of it.
SMALL_BYTES = 2 << 20


class _Changed(Exception):
    """The server's file is not the one that our spans came from."""


class RemoteFile(File):
    def __init__(
        self,
        artifact: Artifact,
        url: str,
        path: Path,
        http: Http,
        pool: Executor,
        reporter: Reporter,
    ) -> None:
        self.name, self.path = artifact.filename, path
        self._url, self._announced = url, artifact.size
        self._http, self._pool, self._reporter = http, pool, reporter
        self._part = Part(path)
        self.descriptor = self._part.descriptor
        self._ranges_work: bool | None = None
        self._joined = False  # from more than one response
        self._abandoned = False
        # With no digest to tell, what an earlier run left may be of a file that was replaced since.
        self._may_be_stale = artifact.sha256 is None

    def size(self) -> int:
        if self._part.size is None:
            self.fetch([])
        assert self._part.size is not None
        return self._part.size

    def fetch(self, spans: list[Span], *, or_whole: bool = True) -> None:
        if self.sha256 is None and (self._part.size is None or subtract(spans, self._part.spans)):
            with self._writing():
                self._fetch_ranges(spans, or_whole)

    def complete(self, expected: str | None, test: Callable[[File], None]) -> str:
        if self.sha256 is None:
            with self._writing():
                self._part.want_whole()
                self._joined = bool(self._part.spans)
                digest = self._fetch_ranges(None, True)
                if self._joined and not self._is_sound(digest, expected, test):
                    self._reporter.detail(f"The parts of {self.name} do not fit; getting it in one piece")
                    self._part.start_over()
                    self._stream_whole()
                    digest = None
                self.sha256 = digest or self._hash()
        if expected and self.sha256 != expected:
            raise wrong_digest(shown(self._url), expected, self.sha256)
        return self.sha256

    def close(self, keep: Keep) -> None:
        self._part.reload()
        worth_keeping = {
            Keep.NOTHING: False,
            Keep.UNFINISHED: self._part.wanted_whole and self.sha256 is None,
            Keep.WHOLE_FILES: self._part.wanted_whole,
            Keep.EVERYTHING: True,
        }
        # The next run will know the digest, and look under that.
        name = part_name(self.name, self.sha256) if self.sha256 else self.path.name
        self._part.close(keep_as=name if worth_keeping[keep] and self._part.spans else None)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        message = f"Waiting for another process that is downloading {self.name}"
        say = locks.once(lambda: self._reporter.note(message))

        def waiting() -> None:
            self._http.check_running()
            say()

        with locks.exclusive(self.path.with_suffix(".lock"), waiting):
            self._part.reload()
            if self._may_be_stale and self._part.spans:
                self._http.retrying(self._url, self._drop_if_replaced)
            self._may_be_stale = False
            yield

    def _drop_if_replaced(self) -> None:
        with self._http.request(self._url, {"Range": "bytes=0-0"}) as reply:
            reply.require_archive()
            if (reply.file_size, _validator(reply)) != (self._part.size, self._part.validator):
                self._part.start_over()

    def _is_sound(self, digest: str | None, expected: str | None, test: Callable[[File], None]) -> bool:
        if expected:
            return (digest or self._hash()) == expected
        try:
            test(self)
        except IntegrityError:
            return False
        return True

    def _hash(self) -> str:
        digest = hashlib.sha256()
        self.feed(digest, 0, self.size())
        return digest.hexdigest()

    def _fetch_ranges(self, wanted: list[Span] | None, or_whole: bool) -> str | None:
        """Get the spans (None: all). Returns the sha256 if it was worked out on the way."""
        try:
            if self._ranges_work is False:
                raise NoRanges
            if wanted is None and not self._part.spans and 0 < (self._announced or 0) <= SEGMENT_BYTES:
                self._stream_whole()
                return None
            if self._part.size is None:
                self._fetch_span((0, 1), alone=True, or_whole=or_whole)
            return self._fetch_holes(wanted, or_whole)
        except (NoRanges, _Changed) as error:
            if isinstance(error, NoRanges):
                self._ranges_work = False
            if not or_whole:
                raise NoRanges from None
            if self._part.size is None or subtract([(0, self._part.size)], self._part.spans):
                self._part.start_over()
                self._stream_whole()
            return None

    def _stream_whole(self) -> None:
        self._joined = False
        self._fetch_span(None, alone=True, or_whole=True)

    def _fetch_holes(self, wanted: list[Span] | None, or_whole: bool) -> str | None:
        size = self.size()
        spans = [(0, size)] if wanted is None else [(start, min(end, size)) for start, end in wanted]
        if self._ranges_work is None and (holes := subtract(spans, self._part.spans)):
            # One request first: a server that ignores ranges must not be asked for many at once.
            self._fetch_span((holes[0][0], holes[0][0] + 1), alone=True, or_whole=or_whole)
        holes = subtract(spans, self._part.spans)
        missing = sum(end - start for start, end in holes)
        require_space(self.path.parent, missing, f"Downloading {self.name}")
        self._reporter.expect(self.name, missing)
        self._joined = self._joined or bool(holes)
        segments = [
            (at, min(at + SEGMENT_BYTES, end))
            for start, end in holes
            for at in range(start, end, SEGMENT_BYTES)
        ]
        if wanted is not None and missing <= SMALL_BYTES:
            for segment in segments:  # Not through the pool, where large downloads would hold it up.
                self._fetch_span(segment)
            return None

        futures = [self._pool.submit(self._fetch_span, segment) for segment in segments]
        digest, hashed = hashlib.sha256(), 0
        try:
            for future, (_, end) in zip(futures, segments, strict=True):
                future.result()
                if wanted is None:
                    self.feed(digest, hashed, end)
                    hashed = end
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                self._http.stop()
            self._abandoned = True
            wait([future for future in futures if not future.cancel()])
            self._abandoned = False
            raise
        if wanted is not None:
            return None
        self.feed(digest, hashed, size)
        return digest.hexdigest()

    def _fetch_span(self, span: Span | None, *, alone: bool = False, or_whole: bool = False) -> None:
        """Get one span (None: all) with retries. A request made `alone` may restart or replace the copy."""
        part = self._part
        position, end = span or (0, None)

        def attempt() -> None:
            nonlocal position, end
            while (end is None or position < end) and not self._abandoned:
                last: int | None
                ranged = self._ranges_work is not False and end is not None
                headers = {"Range": f"bytes={position}-{end - 1}"} if ranged and end else {}
                with self._http.request(self._url, headers) as reply:
                    reply.require_archive()
                    if reply.status == 206:
                        last, total = _content_range(reply, position, end)
                        self._ranges_work, self._joined = True, self._joined or span is None
                        if (total, _validator(reply)) != (part.size, part.validator):
                            if not alone or position > 1 or part.spans:
                                raise _Changed
                            part.start_over(self._within_limit(total), _validator(reply))
                    else:
                        length = reply.headers.get("content-length", "")
                        last = int(length) if length.isdigit() else None
                        if ranged:
                            self._ranges_work = False
                        if not alone or not (or_whole or (last or SMALL_BYTES) < SMALL_BYTES):
                            raise NoRanges
                        self._start_whole(last, _validator(reply))
                        position, end = 0, last
                    for piece in reply.body:
                        if self._abandoned:
                            return
                        if position + len(piece) > (limits.ARCHIVE_BYTES if last is None else last):
                            raise Transient("it sends more than it announced")
                        part.write(piece, position)
                        position += len(piece)
                        self._reporter.advance(self.name, len(piece))
                    if last is None:
                        end = position
                        part.set_size(position)
                    elif position < last:
                        raise Transient("the reply is cut short")

        def progress() -> int:
            return position

        for remaining in (2, 1, 0):
            try:
                return self._http.retrying(self._url, attempt, progress=progress)
            except Refused as error:
                if error.status != 416:
                    raise
                failure: Exception = NoRanges()
            except (NoRanges, _Changed) as error:
                failure = error
            if span is not None:
                raise failure
            if not remaining:
                raise NetworkError(
                    f"{shown(self._url)} keeps changing while it is downloaded.", "Run again in a while."
                )
            # A whole download was cut, and what came next does not continue it.
            self._ranges_work, position, end = False, 0, None
        return None

    def _start_whole(self, length: int | None, validator: str | None) -> None:
        self._part.start_over(None if length is None else self._within_limit(length), validator)
        self._joined, self.came_whole = False, True
        require_space(self.path.parent, length or 0, f"Downloading {self.name}")
        self._reporter.expect(self.name, length or self._announced or 0)

    def _within_limit(self, size: int) -> int:
        if size > limits.ARCHIVE_BYTES:
            raise NetworkError(
                f"{shown(self._url)} has {human_size(size)}; the limit is {human_size(limits.ARCHIVE_BYTES)}.",
                "Check that it is a libtorch archive.",
            )
        return size


def _content_range(reply: Reply, start: int, end: int | None) -> tuple[int, int]:
    """Where the reply ends, and the size of the file. A server that misreports is not asked again."""
    found = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", reply.headers.get("content-range", "").strip())
    if not found or end is None:
        raise NoRanges
    first, last, total = map(int, found.groups())
    length = reply.headers.get("content-length", str(last + 1 - first))
    if first != start or not first <= last < min(end, total) or length != str(last + 1 - first):
        raise NoRanges
    return last + 1, total


def _validator(reply: Reply) -> str | None:
    return reply.headers.get("etag") or reply.headers.get("last-modified")
