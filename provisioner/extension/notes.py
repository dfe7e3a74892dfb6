"""What the processes of a build leave for `provision wheel` to read: a small JSON file for each fact."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from provisioner.model.plan import short_hash


class Notes:
    def __init__(self, workspace: Path) -> None:
        self.folder = workspace / "notes"

    def add(self, kind: str, value: object) -> None:
        self.folder.mkdir(exist_ok=True)
        draft = self.folder / f".{os.getpid()}"
        draft.write_text(json.dumps(value), encoding="utf-8")
        draft.replace(self.folder / f"{kind}-{short_hash(json.dumps(value))}")

    def all(self, kind: str) -> list[Any]:
        """Oldest first."""
        files = sorted(self.folder.glob(f"{kind}-*"), key=lambda file: file.stat().st_mtime_ns)
        return [json.loads(file.read_bytes()) for file in files]

    def last(self, kind: str) -> Any:
        return next(reversed(self.all(kind)), None)
