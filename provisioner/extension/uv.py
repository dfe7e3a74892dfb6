"""What uv is doing when it runs a build. It tells the build nothing, so its own process is asked."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
from contextlib import suppress
from itertools import pairwise, takewhile
from pathlib import Path

import psutil

from provisioner.settings.uv import UvSettings

_COMMANDS = ("add", "build", "export", "lock", "pip", "remove", "run", "sync", "tool", "tree")


def is_building() -> bool:
    return "UV" in os.environ


def project_at_work() -> Path | None:
    """The project or workspace whose uv.lock uv is about to install. This build may be of one of its dependencies."""
    with suppress(psutil.Error, OSError):
        parent = psutil.Process(os.getppid())
        if not is_building() or not os.path.samefile(parent.exe(), os.environ["UV"]):
            return None
        words = [part for word in parent.cmdline()[1:] for part in word.split("=", 1)]
        # What follows a script is the script's own.
        words = list(takewhile(lambda word: not re.fullmatch(r"--|-m|python[\d.]*|.*\.py", word), words))
        command = next((word for word in words if word in _COMMANDS), None)
        if command in (None, "pip", "tool") or "--no-project" in words:
            return None
        if (
            command == "build" and not Path("PKG-INFO").exists()
        ):  # It takes the project's folder as an argument.
            return UvSettings(Path.cwd()).workspace
        named = Path(
            parent.cwd(), dict(pairwise(words)).get("--project") or os.environ.get("UV_PROJECT", ".")
        )
        return UvSettings(named.resolve() if named.is_dir() else Path(parent.cwd())).workspace
    return None


def site_of(project: Path) -> Path:
    """Where `uv sync` puts packages, whether or not they are there yet."""
    root = project / os.environ.get("UV_PROJECT_ENVIRONMENT", ".venv")
    return Path(sysconfig.get_path("platlib", vars={"base": root, "platbase": root}))


def likely_sites() -> list[str]:
    """As uv looks for an environment: the activated one, .venv, the system."""
    activated = (Path(folder).parent for folder in os.get_exec_path())
    above = (folder / ".venv" for folder in (Path.cwd(), *Path.cwd().parents))
    others = (root for root in (*activated, *above) if root != Path(sys.prefix))
    roots = (root for root in others if os.path.isfile(root / "pyvenv.cfg"))
    return list(map(str, next(roots, Path(sys.base_prefix)).glob("lib/python3*/site-packages")))
