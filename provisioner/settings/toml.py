"""Find TOML files, and read them as editors save them."""

from __future__ import annotations

import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from provisioner.errors import UsageError


class Unquoted(str):
    """A TOML float as it was typed: 2.10 stays "2.10"."""


def read_toml(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"), parse_float=Unquoted)
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        step = 'Correct that line. Text and versions go in straight quotes: torch = "2.9.1".'
        raise UsageError(f"{path} is not valid TOML: {error}", step) from None


def folders_upwards(start: Path) -> Iterator[Path]:
    for folder in (start, *start.parents):
        if folder != start and folder.stat().st_mode & stat.S_ISVTX:
            break  # Anyone can leave a file in a folder such as /tmp.
        yield folder
