"""Where pip and uv are set to look, so that a machine set up for them is set up for us."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from provisioner.errors import UsageError
from provisioner.settings import values
from provisioner.settings.toml import read_toml

# Those that can change which file a request gets.
VARIABLES = (
    *(
        f"{tool}_{name}"
        for tool in ("PIP", "UV")
        for name in ("INDEX_URL", "EXTRA_INDEX_URL", "FIND_LINKS", "CONFIG_FILE")
    ),
    *("PIP_NO_INDEX", "UV_INDEX", "UV_DEFAULT_INDEX", "UV_NO_CONFIG"),
)


@dataclass
class InstallerSettings:
    main_indexes: list[str] = field(default_factory=list)
    extra_indexes: list[str] = field(default_factory=list)
    find_links: list[str] = field(default_factory=list)
    no_index: bool = False
    certificates: str | None = None
    # Where these settings were looked for, whether or not there is such a file.
    files: list[Path] = field(default_factory=list)

    @property
    def addresses(self) -> list[str]:
        return [*self.main_indexes, *self.extra_indexes, *self.find_links]


def installer_settings(project: Path) -> InstallerSettings:
    found = InstallerSettings()
    for installer, add in (("pip", _add_pip), ("uv", _add_uv)):
        try:
            add(found, project)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UsageError(f"In {installer}'s settings: {error}", "Correct that setting.") from None
    return found


def _add_pip(found: InstallerSettings, project: Path) -> None:
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    found.files += _pip_files()
    for path in filter(os.path.isfile, _pip_files()):
        import configparser

        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read(path, encoding="utf-8-sig")
        except (configparser.Error, UnicodeError):  # Its message can quote a password.
            raise UsageError(f"{path} is not a valid pip settings file.", "See `pip config debug`.") from None
        for name in sections.keys() & parser.sections():
            sections[name].update(
                {key.replace("_", "-").lstrip("-"): text for key, text in parser.items(name)}
            )
    settings = sections["global"] | sections["install"]
    for variable, text in os.environ.items():
        if variable.startswith("PIP_") and text.strip():
            settings[variable[4:].lower().replace("_", "-")] = text

    here = Path.cwd()
    for key, addresses in (
        ("index-url", found.main_indexes),
        ("extra-index-url", found.extra_indexes),
        ("find-links", found.find_links),
    ):
        if text := settings.get(key, "").strip():
            addresses += values.locations(text, here)
    found.no_index = values.boolean(settings.get("no-index", "").strip() or "no")
    if certificates := settings.get("cert", "").strip():
        found.certificates = str(values.path(certificates, here))


def _pip_files() -> list[Path]:
    """From the weakest to the strongest."""
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    files = [*(folder / "pip/pip.conf" for folder in _system_folders()), Path("/etc/pip.conf")]
    if not (named and os.path.exists(named)):
        home = Path(os.path.expanduser("~"))
        files += [home / ".pip/pip.conf", _user_folder() / "pip/pip.conf"]
        files += [home / "Library/Application Support/pip/pip.conf"] if sys.platform == "darwin" else []
    return [*files, Path(sys.prefix, "pip.conf"), *([Path(named)] if named else [])]


def _add_uv(found: InstallerSettings, project: Path) -> None:
    """uv adds up the lists of all its layers, and takes the strongest layer's default index."""
    environment = {
        "index-url": os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL"),
        "extra-index-url": f"{os.environ.get('UV_INDEX', '')} {os.environ.get('UV_EXTRA_INDEX_URL', '')}".split(),
        "find-links": [link for link in os.environ.get("UV_FIND_LINKS", "").split(",") if link.strip()],
    }
    defaults: list[str] = []
    found.files += _uv_files(project)
    for table, base in (
        (environment, Path.cwd()),
        *map(_uv_table, filter(os.path.isfile, _uv_files(project))),
    ):
        table = {**table, **table.get("pip", {})}
        for index in table.get("index", ()):
            if not index.get("explicit"):
                kind = found.find_links if index.get("format") == "flat" else found.extra_indexes
                address = _uv_address(index["url"], base, index.get("name", ""))
                (defaults if index.get("default") else kind).append(address)
        if table.get("index-url"):
            defaults.append(_uv_address(table["index-url"], base))
        found.extra_indexes += [_uv_address(url, base) for url in table.get("extra-index-url", ())]
        found.find_links += [_uv_address(url, base) for url in table.get("find-links", ())]
        found.no_index |= table.get("no-index") is True
    found.main_indexes += defaults[:1]


def _uv_address(text: str, base: Path, name: str = "") -> str:
    if named := re.fullmatch(r"([\w.-]+)=(.+)", text.strip()):
        name, text = named.groups()
    variable = "UV_INDEX_" + re.sub(r"\W", "_", name).upper()
    user, password = (
        quote(os.environ.get(f"{variable}_{part}", ""), safe="") for part in ("USERNAME", "PASSWORD")
    )
    if name and (user or password) and "@" not in text:
        text = text.replace("://", f"://{user}:{password}@", 1)
    return values.location(text.strip(), base)


def _uv_files(project: Path) -> list[Path]:
    """From the strongest to the weakest."""
    if named := os.environ.get("UV_CONFIG_FILE"):
        return [Path(named).absolute()]
    if values.boolean(os.environ.get("UV_NO_CONFIG") or "no"):
        return []
    own = project / "uv.toml" if (project / "uv.toml").is_file() else project / "pyproject.toml"
    return [own, *(folder / "uv/uv.toml" for folder in (_user_folder(), *_system_folders(), Path("/etc")))]


def _uv_table(file: Path) -> tuple[dict[str, Any], Path]:
    document = read_toml(file)
    return document.get("tool", {}).get("uv", {}) if file.name == "pyproject.toml" else document, file.parent


def _user_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))


def _system_folders() -> list[Path]:
    return [Path(folder) for folder in (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]
