"""One httpx transport for each way out of a company network: its proxy, and whom it trusts."""

from __future__ import annotations

import os
import ssl
import sys
import threading
from functools import cached_property

import httpx

from provisioner.errors import ProvisionError
from provisioner.transfer.proxies import proxy_for
from provisioner.transfer.sockets import Backend
from provisioner.urls import shown


def origin(url: httpx.URL) -> tuple[str, str, int]:
    return url.scheme, url.host, url.port or (443 if url.scheme == "https" else 80)


class Routes(httpx.BaseTransport):
    def __init__(self, certificates: str | None) -> None:
        self.sockets = Backend()
        self._certificates = certificates
        self._transports: dict[tuple[str | None, bool], httpx.HTTPTransport] = {}
        self._guard = threading.Lock()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        route = proxy_for(*origin(request.url)), request.url.scheme == "https"
        with self._guard:
            if route not in self._transports:
                self._transports[route] = self._transport(*route)
        return self._transports[route].handle_request(request)

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()

    def _transport(self, proxy: str | None, secure: bool) -> httpx.HTTPTransport:
        limits = httpx.Limits(max_connections=None, keepalive_expiry=15)  # `Http` limits the requests.
        try:
            trust = self._trust if proxy and proxy.startswith("https:") else None
            transport = httpx.HTTPTransport(
                secure and self._trust, limits=limits, proxy=proxy and httpx.Proxy(proxy, ssl_context=trust)
            )
        except (ValueError, httpx.InvalidURL):
            raise ProvisionError(
                f"The proxy {shown(proxy or '')} cannot be used.",
                "Set HTTPS_PROXY or ALL_PROXY to an http://, https://, socks5:// or socks5h:// address.",
            ) from None
        transport._pool._network_backend = self.sockets  # httpx has no argument for it.
        return transport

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
