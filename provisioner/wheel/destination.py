"""The folder that the wheels go to. It has the old wheel or the new one, never a part."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from provisioner.errors import ProvisionError
from provisioner.store.writer import flush


def require_writable(folder: Path) -> None:
    with _explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"\0")


def deliver(wheel: Path, folder: Path) -> Path:
    scratch = folder / f".{os.urandom(8).hex()}.tmp"
    with _explained(folder):
        try:
            shutil.copyfile(wheel, scratch)
            flush(scratch)
            return scratch.replace(folder / wheel.name)
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ProvisionError(
            f"No wheel can be written to {folder}: {error.strerror}.",
            "Correct that, or name another folder with -o.",
        ) from None
