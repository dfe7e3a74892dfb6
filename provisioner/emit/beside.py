"""Put a prefix's DLLs beside a program, since Windows has no rpath. cmake_parts/beside.cmake.in does the same."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path

from provisioner.store import flock
from provisioner.store.cache import replace_text, replacing

# It has the prefix on its first line, and then the names of the copies.
RECEIPT = "provision-dlls.txt"


def copy_dlls(prefix: Path, folder: Path, also_in: list[Path]) -> list[Path]:
    """Copies, since whoever signs or patches them must not reach the cache. The other folders get hard links."""
    sources = sorted(prefix.glob("lib/*.dll"))
    folder.mkdir(parents=True, exist_ok=True)
    with flock.exclusive(folder / "provision-dlls.lock"):
        for place in (folder, *also_in):
            place.mkdir(exist_ok=True)
            _remove_earlier(prefix, place)
            replace_text(
                place / RECEIPT,
                "".join(f"{line}\n" for line in (prefix.as_posix(), *(each.name for each in sources))),
            )
            for source in sources:
                _copy(
                    source if place == folder else folder / source.name,
                    place / source.name,
                    may_link=place != folder,
                )
    return [folder / source.name for source in sources]


def _remove_earlier(prefix: Path, folder: Path) -> None:
    with suppress(FileNotFoundError, ValueError):
        earlier, *names = (
            (folder / RECEIPT).read_text(encoding="utf-8", errors="surrogateescape").splitlines()
        )
        for name in names if earlier != prefix.as_posix() else ():
            if name == Path(name).name and name.endswith(".dll"):
                (folder / name).unlink(missing_ok=True)


def _copy(source: Path, target: Path, *, may_link: bool) -> None:
    wanted = source.stat()
    with suppress(FileNotFoundError):
        there = target.stat()
        if (there.st_size, int(there.st_mtime)) == (wanted.st_size, int(wanted.st_mtime)):
            return
    if may_link:
        with suppress(OSError):
            target.unlink(missing_ok=True)
            os.link(source, target)
            return
    with replacing(target) as scratch:
        shutil.copy2(source, scratch)
