"""Check the GPU code of a finished wheel. Its files are the evidence, whatever the commands were."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

from provisioner.elf.fatbin import Image, device_code
from provisioner.elf.symbols import Symbols
from provisioner.errors import ProvisionError
from provisioner.model.architecture import Architecture, spelled
from provisioner.report import Reporter

_DEVICE_LINK = "__cudaRegisterLinkedBinary_"


def checked_code(binaries: Collection[Path], gpus: Sequence[int], reporter: Reporter) -> list[str]:
    """Names such as sm_86 and compute_90. `gpus` are those that --arch named."""
    found = {path: images for path in binaries if (images := device_code(path))}
    _require_device_link(binaries)
    # A .cu file with no kernel has nothing but empty code.
    code = {
        path: kept
        for path, images in found.items()
        if (kept := {each for each in images if not each.is_empty})
    }
    code = code or found
    every = {image for images in code.values() for image in images}
    if code and (lacking := _not_served(gpus, every)):
        raise ProvisionError(
            f"The wheel has GPU code for {', '.join(_names(every))}, and none for {lacking}, which --arch names.",
            "The project chooses its GPUs in a way of its own. Set its variable for them, or leave that GPU out.",
        )
    for path, images in code.items():
        if lacking := _not_served(gpus, images):
            reporter.warn(
                f"{path.name} has GPU code for {', '.join(_names(images))}, and none for {lacking}."
            )
    return _names(every)


def _not_served(gpus: Sequence[int], images: set[Image]) -> str:
    return spelled(
        Architecture(gpu) for gpu in gpus if not any(image.architecture.runs_on(gpu) for image in images)
    )


def _names(images: set[Image]) -> list[str]:
    return list(dict.fromkeys(map(str, sorted(images, key=lambda each: (each.architecture.ptx, each)))))


def _require_device_link(binaries: Collection[Path]) -> None:
    symbols = {path: Symbols(path) for path in binaries}
    for path, own in symbols.items():
        lacking = {each.name for each in own.imports if each.name.startswith(_DEVICE_LINK)}
        for other in symbols.values() if lacking else ():
            lacking -= {each.name for each in other.exports}
        if lacking:
            raise ProvisionError(
                f"{path.name} has relocatable GPU code that was never linked, so it cannot load: {min(lacking)} "
                "is undefined.",
                "The project must link it with `nvcc -dlink`, or compile it without -rdc=true and -dc.",
            )
