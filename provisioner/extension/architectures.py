"""Which GPUs to compile for."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from provisioner.errors import ProvisionError, UsageError
from provisioner.extension.nvcc import Nvcc
from provisioner.plan import Plan
from provisioner.resolve import releases
from provisioner.resolve.host import host_graphics
from provisioner.settings.values import did_you_mean

VARIABLE = "TORCH_CUDA_ARCH_LIST"
_NAMES = {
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
}


class Architecture(NamedTuple):
    number: int  # 86 for compute capability 8.6
    suffix: str = ""
    ptx: bool = False


def parse_list(text: str) -> list[Architecture]:
    architectures = []
    for word in re.findall(r"""[^\s;,"']+""", re.sub(r"\s*\+\s*", "+", text.lower())):
        for item in _NAMES.get(word.removesuffix("+ptx"), word).split():
            found = re.fullmatch(r"(?:sm_?|compute_)?(\d{1,2})\.?(\d)([af]?)(\+ptx)?", item)
            if not found:
                raise UsageError(
                    f"{VARIABLE} has {word!r}, which is no architecture.{did_you_mean(word, _NAMES)}",
                    'Write compute capabilities, such as "8.6;9.0+PTX".',
                )
            architectures.append(Architecture(int(found[1] + found[2]), found[3], bool(found[4])))
    return architectures


def listed() -> list[Architecture]:
    text = os.environ.get(VARIABLE, "")
    return [] if text.strip().lower() in ("native", "auto") else parse_list(text)


def gencode_args(plan: Plan, nvcc: Nvcc, users_args: list[str]) -> list[str]:
    """Nothing if the user's own arguments name architectures; those are checked all the same."""
    known = nvcc.architectures()
    if any(re.match(r"--?(gencode|generate-code|arch|gpu-architecture)\b", arg) for arg in users_args):
        named = re.findall(r"\b(?:compute|sm)_(\d+)", " ".join(users_args))
        _require([int(number) for number in named], known, nvcc, "the extension's nvcc arguments")
        return []
    if wanted := listed():
        _require([architecture.number for architecture in wanted], known, nvcc, VARIABLE)
    else:
        wanted = _default(plan, known, nvcc)
    args = []
    for number, suffix, ptx in sorted(set(wanted)):
        targets = ("sm", "compute") if ptx else ("sm",)
        args += [f"-gencode=arch=compute_{number}{suffix},code={kind}_{number}{suffix}" for kind in targets]
    return list(dict.fromkeys(args))


def _default(plan: Plan, known: list[int], nvcc: Nvcc) -> list[Architecture]:
    numbers = sorted({10 * gpu.capability[0] + gpu.capability[1] for gpu in host_graphics().gpus})
    if numbers:
        # A GPU that nvcc does not know runs the code of an earlier one of its generation.
        numbers = [
            max((n for n in known if n // 10 == gpu // 10 and n <= gpu), default=gpu) for gpu in numbers
        ]
        _require(numbers, known, nvcc, "this host's GPUs")
    else:
        supported = releases.architectures(plan.version, plan.flavour, plan.platform)
        numbers = [10 * major + minor for major, minor in supported if 10 * major + minor in known]
    return [Architecture(number, ptx=number == numbers[-1]) for number in numbers]


def _require(numbers: list[int], known: list[int], nvcc: Nvcc, origin: str) -> None:
    if lacking := sorted(set(numbers) - set(known)):
        raise ProvisionError(
            f"nvcc {nvcc.release} cannot compile for {_dotted(lacking)} (from {origin}). It has {_dotted(known)}.",
            f"Name only those, in {VARIABLE} or the nvcc arguments, or choose another flavour.",
        )


def _dotted(numbers: list[int]) -> str:
    return ", ".join(f"{number // 10}.{number % 10}" for number in numbers)
