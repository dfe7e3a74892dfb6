"""Change this process's environment."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress


def become(variables: Mapping[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


@contextmanager
def changed_to(variables: Mapping[str, str], folder: str | None = None) -> Iterator[None]:
    environment, here = dict(os.environ), os.getcwd()
    is_elsewhere = folder not in (None, here)
    if folder and is_elsewhere:
        os.chdir(folder)
    become(variables)
    try:
        yield
    finally:
        become(environment)
        if is_elsewhere:
            with suppress(PermissionError):  # As under `sudo -u`.
                os.chdir(here)
