"""Requests: redirects, credentials, retries, and the difference between "not here" and "no answer"."""

from __future__ import annotations

import netrc
import os
import ssl
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import TypeVar

import httpcore
import httpx
import socksio

from provisioner import limits
from provisioner.about import DISTRIBUTION, VERSION
from provisioner.errors import Cancelled, NetworkError, ProvisionError
from provisioner.report import Reporter, human_size
from provisioner.transfer.transport import Transport, port_of
from provisioner.urls import shown

CONNECTIONS = 16
_ATTEMPTS = 6
_HEADERS = {"User-Agent": f"{DISTRIBUTION}/{VERSION}", "Accept": "*/*", "Accept-Encoding": "identity"}
_CONNECTION_ERRORS = (
    httpcore.NetworkError,
    httpcore.TimeoutException,
    httpcore.ProtocolError,
    httpcore.ProxyError,
    socksio.SOCKSError,
)
S = TypeVar("S")
T = TypeVar("T")
OFFLINE_STEP = "Run once without --offline, or pass --find-links with a folder from `provision cache mirror`."


class Transient(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, reason: str, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class Refused(NetworkError):
    def __init__(self, url: str, status: int) -> None:
        step = "Check the address. If the file was there before, run again with --upgrade."
        if status in (401, 403, 407):
            step = "Give credentials in the address or in ~/.netrc, or check those that you gave."
        super().__init__(f"{shown(url)} answered with status {status}.", step)
        self.status = status


@dataclass(frozen=True)
class Reply:
    url: str  # after redirects
    status: int
    headers: Mapping[str, str]
    body: Iterator[bytes]

    @property
    def file_size(self) -> int | None:
        size = self.headers.get("content-range" if self.status == 206 else "content-length", "").rpartition(
            "/"
        )[2]
        return int(size) if size.isdigit() else None

    def require_archive(self) -> None:
        if self.headers.get("content-type", "").startswith("text/html"):
            raise NetworkError(
                f"{shown(self.url)} answered with a web page, not an archive. It may be a login page.",
                "Log in to the network, or give credentials in the address or in ~/.netrc.",
            )


@dataclass(frozen=True)
class Document:
    url: str
    content_type: str
    data: bytes


class Http:
    def __init__(
        self,
        reporter: Reporter,
        *,
        offline: bool = False,
        timeout: float = 30,
        certificates: str | None = None,
        logins: Iterable[str] = (),
    ) -> None:
        """A user and password in one of the `logins` addresses go to that address's host alone."""
        self.offline = offline
        self.received = 0
        self.stopping = threading.Event()
        self._reporter = reporter
        self._timeout = timeout
        self._transport = Transport(certificates)
        self._slots = threading.BoundedSemaphore(CONNECTIONS)
        self._guard = threading.Lock()
        self._logins: dict[tuple[tuple[str, str, int], str], tuple[str, str]] = {}  # by origin and path
        for url in logins:
            self._without_login(_parse(url))

    def stop(self) -> None:
        self.stopping.set()
        self._transport.backend.cut_all()

    def resume(self) -> None:
        self.stopping.clear()

    def close(self) -> None:
        self._transport.close()

    def in_parallel(self, work: Callable[[S], T], items: Iterable[S]) -> list[T]:
        """An error or Ctrl-C stops the other requests, which the pool would otherwise wait for."""
        with ThreadPoolExecutor(8) as pool:
            try:
                return list(pool.map(work, items))
            except BaseException:
                self.stop()
                raise

    def check_running(self) -> None:
        if self.stopping.is_set():
            raise Cancelled

    @contextmanager
    def request(self, url: str, headers: Mapping[str, str], *, patient: bool = True) -> Iterator[Reply]:
        """One attempt at a GET. Raises Transient, also while the body is read, or Refused."""
        if self.offline:
            raise ProvisionError(
                f"{shown(url)} is needed, and --offline allows no network.",
                OFFLINE_STEP,
            )
        with self._slots:
            try:
                with closing(self._follow(_parse(url), headers, patient)) as response:
                    _check_status(url, response)
                    yield Reply(
                        str(response.url), response.status_code, response.headers, self._body(response)
                    )
            except _CONNECTION_ERRORS as error:
                self.check_running()
                if isinstance(error.__context__, ssl.SSLCertVerificationError):
                    raise NetworkError(
                        f"The certificate of {shown(url)} is not trusted: {error.__context__.verify_message}.",
                        "For a private authority, name its PEM file in SSL_CERT_FILE or pip's `cert`.",
                    ) from None
                raise Transient(str(error) or type(error).__name__) from None

    def retrying(
        self, url: str, attempt: Callable[[], T], *, patient: bool = True, progress: Callable[[], int] = int
    ) -> T:
        """Repeat `attempt` with back-off. One that got much further than the last is no failure."""
        failures, furthest = 0, progress()
        while True:
            try:
                return attempt()
            except Transient as error:
                failures = 1 if progress() >= furthest + 65536 else failures + 1
                furthest = max(furthest, progress())
                allowed, longest = (_ATTEMPTS, limits.RETRY_AFTER_SECONDS) if patient else (2, 3)
                if failures >= allowed or error.retry_after > longest:
                    raise NetworkError(
                        f"{shown(url)} cannot be read: {error}.",
                        "Check the network and any proxy, and run again. Downloads resume where they stopped.",
                    ) from None
                pause = max(error.retry_after, 0.125 * 2**failures)
                tell = self._reporter.note if pause > 4 else self._reporter.detail
                tell(f"Retrying {shown(url)} in {pause:.1f} s: {error}")
                self.stopping.wait(pause)
                self.check_running()

    def document(
        self,
        url: str,
        limit: int,
        *,
        accept: str = "*/*",
        absent: tuple[int, ...] = (404,),
        patient: bool = True,
    ) -> Document | None:
        """A page or a metadata file, or None where the status is one that means "not here"."""

        def attempt() -> Document:
            with self.request(url, {"Accept": accept, "Accept-Encoding": "gzip"}, patient=patient) as reply:
                return Document(reply.url, reply.headers.get("content-type", ""), _read_all(reply, limit))

        try:
            return self.retrying(url, attempt, patient=patient)
        except Refused as error:
            if error.status in absent:
                return None
            raise

    def _follow(self, url: httpx.URL, headers: Mapping[str, str], patient: bool) -> httpx.Response:
        connect = min(self._timeout, 10 if patient else 2.5)
        timeout = httpx.Timeout(self._timeout if patient else min(self._timeout, 4), connect=connect)
        extensions = {"timeout": timeout.as_dict()}
        for _ in range(limits.REDIRECTS + 1):
            self.check_running()
            url = self._without_login(url)
            self._reporter.detail(f"GET {shown(str(url))} {headers.get('Range', '')}".rstrip())
            request = httpx.Request("GET", url, headers={**_HEADERS, **headers}, extensions=extensions)
            if login := self._login_for(url):
                request = next(httpx.BasicAuth(*login).auth_flow(request))
            # Not through httpx.Client, which logs each address with its query, and setuptools prints that.
            response = self._transport.handle_request(request)
            response.request = request
            if not response.has_redirect_location:
                return response
            response.close()
            try:
                target = url.join(response.headers["location"])
            except (httpx.InvalidURL, ValueError):
                raise Transient("it redirects to an invalid address") from None
            if target.scheme not in ("https", url.scheme):
                raise NetworkError(
                    f"{shown(str(url))} redirects to {shown(str(target))}, which is not https.",
                    "Have the server redirect to https, or use another mirror.",
                )
            url = _parse(str(target))
        raise NetworkError(
            f"{shown(str(url))} redirects more than {limits.REDIRECTS} times.",
            "Check the address; a server that wants a login often does this.",
        )

    def _without_login(self, url: httpx.URL) -> httpx.URL:
        if url.userinfo:
            self._logins = {**self._logins, (_origin(url), url.path): (url.username, url.password)}
        return url.copy_with(userinfo=b"", fragment=None)

    def _login_for(self, url: httpx.URL) -> tuple[str, str] | None:
        # Not netrc's `default` entry: that would send a password to any host that we are sent to.
        user, _, password = self._netrc.get(url.host, ("", "", ""))
        from_netrc = (user, password or "") if user or password else None
        # One host may have a token for each project, so the login with the nearest path wins.
        logins = {path: login for (origin, path), login in self._logins.items() if origin == _origin(url)}
        nearest = max(
            logins, key=lambda path: (len(os.path.commonpath([path, url.path])), -len(path)), default=""
        )
        login = logins.get(nearest)
        return from_netrc if login is None or login == (user, "") else login

    @cached_property
    def _netrc(self) -> Mapping[str, tuple[str, str | None, str | None]]:
        path = os.path.expanduser(os.environ.get("NETRC") or "~/.netrc")
        try:
            return netrc.netrc(path).hosts
        except FileNotFoundError:
            return {}
        except (netrc.NetrcParseError, OSError, UnicodeError):  # Its message can quote a password.
            self._reporter.warn(f"{path} cannot be read as a netrc file, so it is not used.")
            return {}

    def _body(self, response: httpx.Response) -> Iterator[bytes]:
        for piece in response.iter_raw():
            self.check_running()
            with self._guard:
                self.received += len(piece)
            yield piece


def _origin(url: httpx.URL) -> tuple[str, str, int]:
    return url.scheme, url.host, port_of(url)


def _parse(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url)
        parsed.host.encode("idna")
    except (httpx.InvalidURL, UnicodeError):
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise NetworkError(
            f"{shown(url)} is not a valid address.", "Correct the setting or page that gives it."
        )
    return parsed


def _check_status(url: str, response: httpx.Response) -> None:
    status = response.status_code
    if status in (408, 425, 429) or status >= 500:
        wait = _retry_after(response.headers.get("retry-after", ""))
        raise Transient(
            f"status {status}" + (f", and it asks for a wait of {wait:.0f} s" if wait else ""), wait
        )
    if status not in (200, 206):
        raise Refused(url, status)


def _retry_after(value: str) -> float:
    try:
        return (
            float(value)
            if value.isdigit()
            else max(0, parsedate_to_datetime(value).timestamp() - time.time())
        )
    except (ValueError, OverflowError):
        return 0


def _read_all(reply: Reply, limit: int) -> bytes:
    # Inflated here, a bounded amount at a time: httpx would expand a whole piece of a gzip bomb.
    inflater = zlib.decompressobj(31) if reply.headers.get("content-encoding") == "gzip" else None
    data = bytearray()
    for piece in reply.body:
        try:
            data += inflater.decompress(piece, limit + 1 - len(data)) if inflater else piece
        except zlib.error:
            raise Transient("its compressed body is damaged") from None
        if len(data) > limit or (inflater and len(inflater.unused_data) > limit):
            raise NetworkError(
                f"{shown(reply.url)} is larger than the limit of {human_size(limit)}.",
                "Check that the address is that of a package index.",
            )
    if inflater and not inflater.eof:
        raise Transient("its compressed body is cut short")
    return bytes(data)
