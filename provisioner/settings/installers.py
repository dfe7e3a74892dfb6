"""One setup from pip's and uv's, so that a machine that is set up for them is set up for us."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from provisioner.errors import UsageError
from provisioner.settings.pip import pip_setup
from provisioner.settings.setup import Access, Setup
from provisioner.settings.uv import UvSettings

# Those that can change which file a request gets.
VARIABLES = (
    *(
        f"{tool}_{name}"
        for tool in ("PIP", "UV")
        for name in ("INDEX_URL", "EXTRA_INDEX_URL", "FIND_LINKS", "CONFIG_FILE")
    ),
    *(
        "PIP_NO_INDEX",
        "UV_INDEX",
        "UV_DEFAULT_INDEX",
        "UV_NO_CONFIG",
        "UV_NO_SOURCES",
        "UV_NO_SOURCES_PACKAGE",
        "UV_INDEX_STRATEGY",
        "UV_TORCH_BACKEND",
    ),
)


def installer_setup(start: Path) -> Setup:
    """Where both name indexes, pip's count, unless the project has uv settings."""
    with _reading("pip"):
        pips = pip_setup()
    with _reading("uv"):
        settings = UvSettings(start)
        uvs = settings.setup()
    uv_decides = uvs.names_indexes and (settings.has_project or not pips.names_indexes)
    first, second = (uvs, pips) if uv_decides else (pips, uvs)
    one, other = first.access, second.access
    return replace(
        first,
        main_index=first.main_index or second.main_index,  # A mirror of PyPI serves whoever would ask PyPI.
        last_resorts=[] if first.no_index else [*second.extra_indexes, *filter(None, [second.main_index])],
        other_pins=uvs.other_pins,
        find_links=[*pips.find_links, *uvs.find_links],
        access=Access(
            one.proxy or other.proxy,
            one.authorities + other.authorities,
            one.client_certificate or other.client_certificate,
            one.trusted_hosts + other.trusted_hosts,
            one.uses_keyring or other.uses_keyring,
        ),
        files=list(dict.fromkeys(pips.files + uvs.files)),
    )


def torch_backend(start: Path) -> tuple[str, str] | None:
    with _reading("uv"):
        return UvSettings(start).torch_backend()


def uv_workspace(project: Path) -> Path:
    with _reading("uv"):
        return UvSettings(project).workspace or project


@contextmanager
def _reading(installer: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UsageError(f"In {installer}'s settings: {error}", "Correct that setting.") from None
