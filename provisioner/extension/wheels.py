"""What must hold for a finished wheel."""

from __future__ import annotations

import zipfile
from pathlib import Path

from provisioner.elf.stub import is_stub
from provisioner.errors import ProvisionError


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
