"""Unpack a conda package into the shape of an ordinary CUDA toolkit."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from provisioner.errors import ProvisionError
from provisioner.model.plan import Artifact
from provisioner.store.manifest import Contents, measure


def unpack_conda(package: Path, artifact: Artifact, folder: Path) -> Contents:
    from rattler.exceptions import ExtractError
    from rattler.package_streaming import extract

    raw = folder / ".package"
    # rattler tells the format by the file's ending, which a .part file lacks.
    named = folder / artifact.filename
    named.symlink_to(package)
    try:
        extract(named, raw)
    except (ExtractError, OSError) as error:
        raise ProvisionError(
            f"{artifact.filename} cannot be unpacked: {error}", "Check the free space, and run again."
        ) from error
    contents = Contents()
    for source in sorted(raw.rglob("*")):
        # The package's links only tie targets/ to the top, where we put its files.
        path = re.sub(r"^targets/[^/]+/", "", source.relative_to(raw).as_posix())
        path = re.sub(r"^info/licenses/", f"share/licenses/{artifact.name}/", path)
        if source.is_file() and not source.is_symlink() and re.match(r"(bin|include|lib|nvvm|share)/", path):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            # A copy, so that the mode follows the umask.
            mode = 0o777 if source.stat().st_mode & 0o100 else 0o666
            os.close(os.open(folder / path, os.O_CREAT | os.O_WRONLY, mode))
            contents.files[path] = measure(shutil.copyfile(source, folder / path))
    shutil.rmtree(raw)
    named.unlink()
    return contents
