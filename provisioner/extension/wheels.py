"""What must hold for a finished wheel."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from provisioner.elf.stub import is_stub
from provisioner.errors import ProvisionError
from provisioner.extension.target import Target
from provisioner.model.versions import release_numbers
from provisioner.report import Reporter


class Pin(NamedTuple):
    requirement: str
    label: str


def pin_for(target: Target, stable: Sequence[tuple[int, int] | None]) -> Pin:
    """`stable` has, for each extension, the release whose stable ABI it keeps to."""
    is_stable = None not in stable
    major, minor = max(filter(None, stable)) if is_stable else release_numbers(target.version)[:2]
    requirement = f"torch>={major}.{minor}" if is_stable else f"torch=={major}.{minor}.*"
    return Pin(requirement, f"torch{major}.{minor}{target.flavour}")


def report_missing_cuda(subject: str, target: Target, reporter: Reporter) -> None:
    problem = f"{subject}, although the flavour is {target.flavour}."
    if target.is_flavour_named:
        raise ProvisionError(
            problem, "Set the variable by which this project turns CUDA on, or ask for the cpu flavour."
        )
    reporter.warn(problem)


def refuse_stubs(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        small = (info for info in archive.infolist() if ".so" in info.filename and info.file_size < 1 << 20)
        stubs = [info.filename for info in small if is_stub(archive.read(info))]
    if stubs:
        wheel.unlink()
        raise ProvisionError(
            f"{wheel.name} would hold empty link stubs, which would hide the real libraries: {', '.join(stubs)}.",
            "Leave torch's and NVIDIA's libraries out of the package; pip's torch brings them.",
        )
