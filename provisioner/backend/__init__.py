"""A build backend for setup.py files that import torch: setuptools, with a stand-in `torch` in reach."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from provisioner.backend.requirements import SITE, without_torch
from provisioner.extension.process import MAKING_SDIST, STAND_IN

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def _hook(name: str) -> Callable[..., Any]:
    def hook(*args: Any, **kwargs: Any) -> Any:
        # The legacy backend is the ordinary one, but it also lets setup.py import from its own folder.
        from setuptools.build_meta import __legacy__ as backend

        sys.path.insert(0, str(SITE))
        # For the programs that setup.py starts: CMake projects ask `python -c "import torch"` for paths.
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(SITE), os.environ.get("PYTHONPATH"))))
        os.environ[STAND_IN] = "1"
        os.environ[MAKING_SDIST] = "1" if name.endswith("sdist") else ""
        result = getattr(backend, name)(*args, **kwargs)
        return without_torch(result) if name.startswith("get_requires") else result

    return hook


build_editable = _hook("build_editable")
build_sdist = _hook("build_sdist")
build_wheel = _hook("build_wheel")
get_requires_for_build_editable = _hook("get_requires_for_build_editable")
get_requires_for_build_sdist = _hook("get_requires_for_build_sdist")
get_requires_for_build_wheel = _hook("get_requires_for_build_wheel")
prepare_metadata_for_build_editable = _hook("prepare_metadata_for_build_editable")
prepare_metadata_for_build_wheel = _hook("prepare_metadata_for_build_wheel")
