"""An httpx transport on our sockets, with the proxies and certificates of a company network."""

from __future__ import annotations

import os
import ssl
import sys
import threading
from collections.abc import Iterator
from functools import cached_property

import httpcore
import httpx

from provisioner.errors import ProvisionError
from provisioner.transfer.proxies import proxy_for
from provisioner.transfer.sockets import Backend
from provisioner.urls import shown


def port_of(url: httpx.URL) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


class Transport(httpx.BaseTransport):
    """Raises httpcore's exceptions as they are; `Http` sorts them."""

    def __init__(self, certificates: str | None) -> None:
        self.backend = Backend()
        self._certificates = certificates
        self._pools: dict[tuple[str | None, bool], httpcore.ConnectionPool] = {}
        self._guard = threading.Lock()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        response = self._pool_for(url).handle_request(
            httpcore.Request(
                request.method,
                httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path),
                headers=request.headers.raw,
                extensions=request.extensions,
            )
        )
        return httpx.Response(response.status, headers=response.headers, stream=_Body(response))

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    def _pool_for(self, url: httpx.URL) -> httpcore.ConnectionPool:
        proxy, secure = proxy_for(url.scheme, url.host, port_of(url)), url.scheme == "https"
        with self._guard:
            if (proxy, secure) not in self._pools:
                self._pools[proxy, secure] = httpcore.ConnectionPool(
                    ssl_context=self._trust if secure else None,
                    proxy=self._proxy(proxy) if proxy else None,
                    max_connections=None,  # `Http` limits the requests in flight.
                    keepalive_expiry=15,
                    network_backend=self.backend,
                )
            return self._pools[proxy, secure]

    def _proxy(self, address: str) -> httpcore.Proxy:
        try:
            proxy = httpx.Proxy(address)
        except (ValueError, httpx.InvalidURL):
            raise ProvisionError(
                f"The proxy {shown(address)} cannot be used.",
                "Set HTTPS_PROXY or ALL_PROXY to an http://, https://, socks5:// or socks5h:// address.",
            ) from None
        url = proxy.url
        port = url.port or (1080 if url.scheme.startswith("socks") else port_of(url))
        return httpcore.Proxy(
            httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=port, target=b"/"),
            auth=proxy.raw_auth,
            ssl_context=self._trust if url.scheme == "https" else None,
        )

    @cached_property
    def _trust(self) -> ssl.SSLContext:
        """The system's authorities, those of SSL_CERT_FILE and SSL_CERT_DIR, and those of pip's `cert`."""
        context = ssl.create_default_context()
        if sys.platform == "darwin" or not context.cert_store_stats()["x509_ca"]:
            import truststore  # Knows the stores that this Python's OpenSSL was not built to find.

            context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if extra := self._certificates:
            try:
                context.load_verify_locations(*((None, extra) if os.path.isdir(extra) else (extra, None)))
            except OSError as error:
                raise ProvisionError(
                    f"The certificates in {extra} cannot be read: {error.strerror}.",
                    "Point pip's `cert` setting (PIP_CERT) at a PEM file.",
                ) from error
        return context


class _Body(httpx.SyncByteStream):
    def __init__(self, response: httpcore.Response) -> None:
        self._response = response

    def __iter__(self) -> Iterator[bytes]:
        return self._response.iter_stream()

    def close(self) -> None:
        self._response.close()
