"""Which GPUs to compile for."""

from __future__ import annotations

from provisioner.errors import ProvisionError
from provisioner.extension.context import say_once
from provisioner.extension.nvcc import Nvcc
from provisioner.model.architecture import Architecture, spelled
from provisioner.model.plan import Plan
from provisioner.model.versions import dotted
from provisioner.resolve import releases
from provisioner.resolve.host import host_graphics
from provisioner.settings.architectures import VARIABLE, listed, parse_list
from provisioner.toolchain import gencode
from provisioner.toolchain.arguments import Arguments


def with_architectures(args: list[str], plan: Plan, nvcc: Nvcc, arch: str | None) -> list[str]:
    """A project's nvcc arguments, completed. Without --arch its own choice stands, and is only checked."""
    if arch:
        args, message = gencode.replace(args, wanted(plan, nvcc, arch))
    else:
        if not Arguments.parse(args).only(*gencode.CHOOSING):
            args, _ = gencode.replace(args, wanted(plan, nvcc, None))
        gpu = only_gpu()
        message = gencode.advice(args, gpu) if gpu else ""
    _require(gencode.named(Arguments.parse(args)), nvcc, "the extension's nvcc arguments")
    say_once(message)
    return args


def wanted(plan: Plan, nvcc: Nvcc, arch: str | None) -> list[Architecture]:
    """From --arch, else TORCH_CUDA_ARCH_LIST, else this host's GPUs, else all that the flavour supports."""
    if arch != "native" and (named := parse_list(arch) if arch else listed()):
        _require(named, nvcc, "--arch" if arch else VARIABLE)
        return named
    known = nvcc.architectures()
    if numbers := [each.number for each in native(known)]:
        _require(list(map(Architecture, numbers)), nvcc, "this host's GPUs")
    elif arch:
        raise no_native()
    else:
        supported = releases.architectures(plan.version, plan.flavour, plan.platform)
        numbers = [10 * major + minor for major, minor in supported if 10 * major + minor in known]
    return [Architecture(number, ptx=not arch and number == numbers[-1]) for number in numbers]


def host_gpus() -> list[int]:
    return sorted({10 * major + minor for major, minor in host_graphics().capabilities})


def native(known: list[int]) -> list[Architecture]:
    """A GPU that is not among the `known` runs the code of an earlier one of its generation."""
    best = (max((n for n in known if Architecture(n).runs_on(gpu)), default=gpu) for gpu in host_gpus())
    return list(map(Architecture, sorted(set(best))))


def only_gpu() -> str | None:
    """The compute capability of this host's GPUs, if there is just one."""
    capabilities = set(host_graphics().capabilities)
    return dotted(capabilities.pop()) if len(capabilities) == 1 else None


def no_native() -> ProvisionError:
    return ProvisionError(
        "--arch is native, and this host has no GPU.", "Name the one to build for, as in --arch 8.6."
    )


def _require(architectures: list[Architecture], nvcc: Nvcc, origin: str) -> None:
    known = nvcc.architectures() if architectures else []
    if lacking := sorted({architecture.number for architecture in architectures} - set(known)):
        raise ProvisionError(
            f"nvcc {nvcc.release} cannot compile for {_dotted(lacking)} (from {origin}). It has {_dotted(known)}.",
            f"Name only those, in --arch, {VARIABLE} or the nvcc arguments, or choose another flavour.",
        )


def _dotted(numbers: list[int]) -> str:
    return spelled(map(Architecture, numbers))
