"""Read TORCH_CUDA_ARCH_LIST."""

from __future__ import annotations

import os
import re

from provisioner.errors import UsageError
from provisioner.model.architecture import Architecture, spelled
from provisioner.settings.values import did_you_mean

VARIABLE = "TORCH_CUDA_ARCH_LIST"
FAMILIES = {
    "kepler": "3.5+ptx",
    "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2+ptx",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1+ptx",
    "volta": "7.0+ptx",
    "volta+tegra": "7.2",
    "turing": "7.5+ptx",
    "ampere": "8.0 8.6+ptx",
    "ampere+tegra": "8.7",
    "ada": "8.9+ptx",
    "hopper": "9.0+ptx",
    "blackwell": "10.0 12.0+ptx",
    "blackwell+tegra": "11.0",
    "rubin": "10.7+ptx",
}


def parse_list(text: str) -> list[Architecture]:
    architectures = []
    for word in re.findall(r"""[^\s;,"']+""", re.sub(r"\s*\+\s*", "+", text.lower())):
        for item in FAMILIES.get(word.removesuffix("+ptx"), word).split():
            found = re.fullmatch(r"(?:sm_?|compute_)?(\d{1,2})\.?(\d)([af]?)(\+ptx)?", item)
            if not found:
                raise UsageError(
                    f"{VARIABLE} has {word!r}, which is no architecture.{did_you_mean(word, FAMILIES)}",
                    'Write compute capabilities, such as "8.6;9.0+PTX".',
                )
            architectures.append(Architecture(int(found[1] + found[2]), found[3], bool(found[4])))
    return architectures


def listed() -> list[Architecture]:
    text = os.environ.get(VARIABLE, "")
    return [] if text.strip().lower() in ("native", "auto") else parse_list(text)


def setting(text: str) -> str:
    """The clean form of --arch: "native", or a list such as "8.6;9.0+PTX"."""
    if text.lower() == "native":
        return "native"
    try:
        wanted = parse_list(text)
    except UsageError:
        wanted = []
    if not wanted:
        raise ValueError(f"{text!r} names no architecture. Write native, 8.6, or a list such as 8.6,9.0+PTX.")
    return spelled(wanted, ";")
