"""What a project's build files say about its torch, and the tools that it will look for."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from provisioner.settings import values
from provisioner.settings.toml import read_toml


def declared_torch(project: Path) -> str:
    """The versions that pyproject.toml allows, to build and to run, as a setting. Empty if it leaves that open."""
    from packaging.requirements import Requirement

    file, limits = project / "pyproject.toml", []
    document = read_toml(file) if file.is_file() else {}
    for table, key in (("build-system", "requires"), ("project", "dependencies")):
        for text in document.get(table, {}).get(key, ()):
            with suppress(ValueError):  # Not a requirement, or one for a torch that we cannot provision.
                each = Requirement(text)
                if each.name.lower() == "torch" and (not each.marker or each.marker.evaluate()):
                    limits += [values.version(str(limit).partition("+")[0]) for limit in each.specifier]
    return ",".join(dict.fromkeys(limits))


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
