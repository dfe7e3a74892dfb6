"""What a project's files say about the tools that it will look for."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path


def _files(project: Path) -> Iterator[Path]:
    """Not those in environments, hidden folders, CMake's folders or our own, which CI keeps in the project."""
    for folder, subfolders, files in os.walk(project):
        yield from (Path(folder, name) for name in files)
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith((".", "provision-v1", "provision-hooks-"))
            and not any(os.path.exists(f"{folder}/{name}/{mark}") for mark in ("pyvenv.cfg", "CMakeFiles"))
        ]


@cache
def cuda_sources(project: Path) -> list[Path]:
    files = (file.relative_to(project) for file in _files(project) if file.suffix == ".cu")
    return [file for file in files if "build" not in file.parts]


@cache
def cmake_text(project: Path) -> str:
    """All of its CMake code, without comments."""
    files = (file for file in _files(project) if file.name == "CMakeLists.txt" or file.suffix == ".cmake")
    return re.sub(r"(?m)^\s*#.*", "", "\n".join(map(_read, files)))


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


def may_build_above(project: Path) -> bool:
    """As the python/ folder of a larger project does."""
    scripts = _scripts(project)
    return bool(
        re.search(r"(?i)\bc?make\b", scripts) and re.search(r"\.\.[/'\"]|\.parent|dirname|pardir", scripts)
    )


def wants_toolkit(project: Path) -> bool:
    return bool(cuda_sources(project)) or looks_for_nvcc(project)


def means_to_compile_cuda(project: Path) -> bool:
    """Whether or not its build gets as far as to import torch."""
    return "cpp_extension" in _scripts(project) or looks_for_nvcc(project)


def _scripts(project: Path) -> str:
    return _read(project / "setup.py") + _read(project / "pyproject.toml")


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
