"""Which GPUs to compile for."""

from __future__ import annotations

import re

from provisioner.errors import ProvisionError
from provisioner.extension.nvcc import Nvcc
from provisioner.model.plan import Plan
from provisioner.resolve import releases
from provisioner.resolve.host import host_graphics
from provisioner.settings.architectures import VARIABLE, Architecture, listed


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
    numbers = sorted({10 * major + minor for major, minor in host_graphics().capabilities})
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
