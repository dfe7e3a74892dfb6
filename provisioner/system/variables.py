"""Change this process's environment."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


def become(variables: Mapping[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


@contextmanager
def changed_to(variables: Mapping[str, str], folder: str | None = None) -> Iterator[None]:
    environment, here = dict(os.environ), os.getcwd()
    os.chdir(folder or here)
    become(variables)
    try:
        yield
    finally:
        become(environment)
        os.chdir(here)
