"""Which Python environment the user means. Installed by pipx or `uv tool`, ours is not theirs."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from provisioner.system import host


def active_environment() -> Path | None:
    """The activated one, or else one that stands first on the PATH."""
    if named := os.environ.get("VIRTUAL_ENV"):
        return Path(named)
    first = next(
        (
            Path(folder)
            for folder in os.get_exec_path()
            if os.path.isfile(f"{folder}/python{host.PROGRAM_SUFFIX}")
        ),
        None,
    )
    if first and (first.parent / "pyvenv.cfg").is_file():
        return first.parent
    return Path(named) if (named := os.environ.get("CONDA_PREFIX")) else None


def active_python() -> str | None:
    import shutil

    active = active_environment()
    own = shutil.which("python", path=active / host.SCRIPTS) if active else None
    return own or shutil.which("python") or shutil.which("python3")


def is_installed_as_tool() -> bool:
    return any(Path(sys.prefix, name).exists() for name in ("pipx_metadata.json", "uv-receipt.toml"))
