"""The small Python modules that go beside an extension. They depend on nothing of ours."""

from __future__ import annotations

import re
from pathlib import Path

from provisioner.emit.flags import BuildFlags
from provisioner.errors import UsageError
from provisioner.model.versions import release_numbers


def check_module(
    name: str, flags: BuildFlags, *, uses_cuda: bool, stable_from: tuple[int, int] | None
) -> str:
    plan = flags.plan
    if flags.can_run:
        return f'"""Written by libtorch-provisioner. {name} makes its own check as it is imported."""\n'
    return _filled(
        "torch_check",
        EXTENSION=name,
        BUILT_FOR=f"{plan.version}+{plan.flavour}",
        RELEASE=stable_from or release_numbers(plan.version)[:2],
        STABLE_ABI=stable_from is not None,
        CUDA_MAJOR=plan.flavour.major if uses_cuda else None,
        CXX11_ABI=flags.cxx11_abi if plan.platform.system.is_gnu and not stable_from else None,
    )


def cache_guard(filename: str, flags: BuildFlags) -> str:
    built_for = f"{flags.plan.version}+{flags.plan.flavour}"
    return _filled("cache_guard", FILENAME=filename, BUILT_FOR=built_for, LIBRARY_DIR=str(flags.library_dir))


def stable_abi_target(arguments: list[str]) -> tuple[int, int] | None:
    """The release that -DTORCH_TARGET_VERSION names: the major in its top byte, and the minor in the next."""
    found = re.search(r"-D\0?TORCH_TARGET_VERSION=([^\0]*)", "\0".join(arguments))
    if not found:
        return None
    if number := re.fullmatch(r"\(?(0[xX][0-9a-fA-F]+|[1-9]\d*)[uUlL]*\)?", found[1].strip()):
        release = int(number[1], 0) >> 56, int(number[1], 0) >> 48 & 0xFF
    elif shifts := re.search(r"(\d+)\w*[\s)]*<<\s*56.*?(\d+)\w*[\s)]*<<\s*48", found[1]):
        release = int(shifts[1]), int(shifts[2])
    else:
        release = 0, 0
    if release[0] < 2:
        raise UsageError(
            f"TORCH_TARGET_VERSION={found[1]} names no release.", "Write 0x020a000000000000 for 2.10."
        )
    return release


def _filled(template: str, **constants: object) -> str:
    text = Path(__file__).with_name(f"{template}.py.in").read_text(encoding="utf-8")
    return text.replace("@CONSTANTS@", "\n".join(f"{name} = {value!a}" for name, value in constants.items()))
