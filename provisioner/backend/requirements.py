"""The build requirements that the stand-in makes needless."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

# The folder that makes `import torch` give the stand-in.
SITE = Path(__file__).with_name("site")


def without_torch(requirements: Iterable[str]) -> list[str]:
    is_ours = re.compile(r"\s*(torch|libtorch[-_.]provisioner)(?![\w.-])", re.IGNORECASE)
    return sorted(requirement for requirement in requirements if not is_ours.match(requirement))
