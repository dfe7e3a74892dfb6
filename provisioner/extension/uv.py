"""What uv is doing when it runs a build. It tells the build nothing, so its own process is asked."""

from __future__ import annotations

import os
import sys
import sysconfig
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil

from provisioner.settings.uv import UvSettings


def is_building() -> bool:
    return "UV" in os.environ


def syncs(folder: Path) -> bool:
    """Whether uv is working on this project or its workspace, and so installs what its uv.lock has."""
    with suppress(psutil.Error, OSError):
        parent = psutil.Process(os.getppid())
        if not is_building() or not os.path.samefile(parent.exe(), os.environ["UV"]):
            return False
        words = [part for word in parent.cmdline()[1:] for part in word.split("=", 1)]
        commands = [
            word for word in words if word in ("add", "build", "lock", "pip", "remove", "run", "sync", "tool")
        ]
        named = dict(pairwise(words)).get("--project") or os.environ.get("UV_PROJECT", ".")
        own, uvs = UvSettings(folder).workspace, UvSettings(Path(parent.cwd(), named).resolve()).workspace
        is_elsewhere = commands[:1] in (["pip"], ["tool"]) or "--no-project" in words
        return bool(own and uvs and own.samefile(uvs)) and not is_elsewhere
    return False


def site_of_project(folder: Path) -> Path:
    """Where `uv sync` puts packages, whether or not they are there yet."""
    root = (UvSettings(folder).workspace or folder) / os.environ.get("UV_PROJECT_ENVIRONMENT", ".venv")
    return Path(sysconfig.get_path("platlib", vars={"base": root, "platbase": root}))


def likely_sites() -> list[str]:
    """As uv looks for an environment: the activated one, .venv, the system."""
    activated = (Path(folder).parent for folder in os.get_exec_path())
    above = (folder / ".venv" for folder in (Path.cwd(), *Path.cwd().parents))
    others = (root for root in (*activated, *above) if root != Path(sys.prefix))
    roots = (root for root in others if os.path.isfile(root / "pyvenv.cfg"))
    return list(map(str, next(roots, Path(sys.base_prefix)).glob("lib/python3*/site-packages")))
