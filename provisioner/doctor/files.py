"""Examine the files that the user named as one process: the first, and what it opens."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from provisioner.archive.pt2 import ModelPackage, is_package
from provisioner.doctor.binary import Examination
from provisioner.doctor.findings import Finding
from provisioner.doctor.machine import cached_libtorch
from provisioner.elf.loader import Node
from provisioner.elf.plugins import is_plugin
from provisioner.errors import ProvisionError, UsageError
from provisioner.resolve.host import Graphics
from provisioner.settings.model import Settings


def examine(files: list[Path], settings: Settings, graphics: Graphics) -> tuple[Node, list[Finding]]:
    with tempfile.TemporaryDirectory(prefix="provision-") as scratch:
        first, *opened = (ModelPackage(path, Path(scratch)) if is_package(path) else path for path in files)
        for each in opened:
            if isinstance(each, Path) and not is_plugin(each):
                raise UsageError(
                    f"{each} is a program, and only the first file may be one.",
                    "Name one program, and then the plugins and models that it opens.",
                )
        if isinstance(first, ModelPackage):
            first, opened = _stand_in_for_program(first, settings), [first, *opened]
        examination = Examination(first, os.environ.get("LD_LIBRARY_PATH", ""), opened)
        findings = list(dict.fromkeys(examination.findings(graphics, settings.source)))
    packages = {
        copy: each.path for each in opened if isinstance(each, ModelPackage) for copy in each.libraries
    }
    for node in examination.process.nodes:
        node.path = node.path and packages.get(node.path, node.path)  # The unpacked copy is gone.
    return examination.process.root, findings


def _stand_in_for_program(model: ModelPackage, settings: Settings) -> Path:
    if libtorch := cached_libtorch(settings):
        return libtorch
    raise ProvisionError(
        f"There is no libtorch to judge {model.path.name} by: the cache lacks the one that the settings choose.",
        "Name the program that loads it first, or run `provision libtorch` with the same settings.",
    )
