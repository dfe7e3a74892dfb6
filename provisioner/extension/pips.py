"""Run our pip on behalf of another Python."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from provisioner.errors import ProvisionError
from provisioner.settings.model import Settings


class Pip:
    def __init__(self, settings: Settings, *, verbose: bool) -> None:
        # The sources that we were given serve pip too. Variables keep credentials off its command line.
        variables = {
            "PIP_QUIET": None if verbose else "1",
            "PIP_NO_INDEX": "1" if settings.offline else None,
            "PIP_INDEX_URL": settings.index_url,
            "PIP_FIND_LINKS": settings.find_links
            and " ".join((*settings.find_links, os.environ.get("PIP_FIND_LINKS", ""))),
        }
        self._environment = os.environ | {name: value for name, value in variables.items() if value}

    def install(self, python: Path, wanted: Sequence[str], *, extra_index: str | None = None) -> None:
        pip = [sys.executable, "-m", "pip", "--python", str(python), "--disable-pip-version-check"]
        environment = dict(self._environment)
        if extra_index:
            environment["PIP_EXTRA_INDEX_URL"] = f"{extra_index} {os.environ.get('PIP_EXTRA_INDEX_URL', '')}"
        # The environment lasts for one build, which imports little of it.
        command = [*pip, "install", "--no-compile", "--", *wanted]
        if subprocess.run(command, stdout=sys.stderr, env=environment).returncode:
            raise ProvisionError(
                f"pip could not install {', '.join(wanted)}.", "The reason is in the output above."
            )

    def ask(self, python: str, question: str, *arguments: str) -> tuple[Any, str | None]:
        """Call a function of `pip_bridge`. Gives its answer, or pip's complaint."""
        spec = importlib.util.find_spec("pip")
        assert spec and spec.origin
        with tempfile.TemporaryDirectory(prefix="provision-") as folder:
            Path(folder, "pip").symlink_to(Path(spec.origin).parent)  # Our other packages may not suit it.
            reply = Path(folder, "reply.json")
            subprocess.run(
                [python, "-I", "-B", str(Path(__file__).with_name("pip_bridge.py")), folder],
                input=json.dumps([str(reply), question, *arguments]).encode(),
                stdout=sys.stderr,
                env=self._environment,
            )
            if not reply.exists():
                return None, "pip stopped; the reason is in the output above."
            answer, problem = json.loads(reply.read_bytes())
        return answer, problem
