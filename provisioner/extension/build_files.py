"""What a project's build files say about the tools that it will look for."""

from __future__ import annotations

import os
import re
from functools import cache
from pathlib import Path


@cache
def cmake_text(project: Path) -> str:
    """All of its CMake code, without comments."""
    texts = []
    for folder, subfolders, files in os.walk(project):
        names = (name for name in files if name == "CMakeLists.txt" or name.endswith(".cmake"))
        texts += [_read(Path(folder, name)) for name in names]
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith(".")
            and not any(
                os.path.exists(f"{folder}/{name}/{mark}") for mark in ("pyvenv.cfg", "CMakeCache.txt")
            )
        ]
    return re.sub(r"(?m)^\s*#.*", "", "\n".join(texts))


def runs_cmake(project: Path) -> bool:
    """Many projects carry CMake files that their Python build never uses."""
    if not (project / "setup.py").is_file():
        return bool(cmake_text(project))
    return re.search(r"(?i)cmake|skbuild|scikit.build", _scripts(project)) is not None


def cmake_uses_torch(project: Path) -> bool:
    return runs_cmake(project) and "torch" in cmake_text(project).lower()


def looks_for_nvcc(project: Path) -> bool:
    """A project with no .cu file of its own may still want the toolkit's headers, or sources from above."""
    return "nvcc" in _scripts(project) or (runs_cmake(project) and "CUDA" in cmake_text(project))


def _scripts(project: Path) -> str:
    return _read(project / "setup.py") + _read(project / "pyproject.toml")


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
