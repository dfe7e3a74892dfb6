"""The hardware that a build of torch is for."""

from __future__ import annotations

import re
from dataclasses import dataclass

PATTERN = r"cpu|cu\d{3}"


@dataclass(frozen=True, order=True)
class Flavour:
    """cpu sorts first, and then CUDA from old to new."""

    kind: str
    version: tuple[int, ...] = ()

    @classmethod
    def named(cls, name: str) -> Flavour | None:
        if not re.fullmatch(PATTERN, name):
            return None
        return CPU if name == "cpu" else cls("cu", (int(name[2:-1]), int(name[-1])))

    @classmethod
    def parse(cls, name: str) -> Flavour:
        if flavour := cls.named(name):
            return flavour
        raise ValueError(f"{name!r} is not a flavour")

    def __str__(self) -> str:
        return self.kind + "".join(map(str, self.version))

    @property
    def is_cuda(self) -> bool:
        return self.kind == "cu"

    @property
    def major(self) -> int:
        return self.version[0]


CPU = Flavour("cpu")
KNOWN_FLAVOURS = [
    Flavour.parse(f"cu{number}") for number in (117, 118, 121, 124, 126, 128, 129, 130, 132, 134)
]
