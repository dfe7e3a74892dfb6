"""Which user and password go with a request. httpx's own would follow no redirect, or go to any host."""

from __future__ import annotations

import netrc
import os
from collections.abc import Mapping
from functools import cached_property

import httpx

from provisioner.report import Reporter
from provisioner.transfer.routes import origin


class Logins:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._known: dict[tuple[tuple[str, str, int], str], tuple[str, str]] = {}  # by origin and path

    def take_from(self, url: httpx.URL) -> httpx.URL:
        """Keep the address's login for its host alone, and return the rest."""
        if url.userinfo:
            self._known = {**self._known, (origin(url), url.path): (url.username, url.password)}
        return url.copy_with(userinfo=b"", fragment=None)

    def sign(self, request: httpx.Request) -> None:
        request.url = url = self.take_from(request.url)
        # Not netrc's `default` entry: that would send a password to any host that we are sent to.
        user, _, password = self._netrc.get(url.host, ("", "", ""))
        # One host may have a token for each project, so the login with the nearest path wins.
        here = {path: login for (place, path), login in self._known.items() if place == origin(url)}
        nearest = max(
            here, key=lambda path: (len(os.path.commonpath([path, url.path])), -len(path)), default=""
        )
        login = here.get(nearest)
        if login in (None, (user, "")) and (user or password):
            login = user, password or ""
        if login:
            next(httpx.BasicAuth(*login).auth_flow(request))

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
