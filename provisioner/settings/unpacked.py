"""A torch that is already on this machine: an environment's package, or an unpacked libtorch."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from provisioner.errors import Unavailable, UsageError
from provisioner.model.versions import Identity
from provisioner.settings.environments import active_python

# An editable install may be known to the import system alone.
_LIST_SITES = """import sys; del sys.path[0]
import importlib.util, os
spec = importlib.util.find_spec("torch")
found = [os.path.dirname(os.path.dirname(spec.origin))] if spec and spec.origin else []
sys.stdout.buffer.write(os.fsencode("\\0".join(found + sys.path)))"""


class UnpackedTorch(NamedTuple):
    path: Path
    identity: Identity
    is_package: bool

    @property
    def is_from_wheel(self) -> bool:
        """An installer replaces libraries. Whoever builds their own may write over them."""
        records = self.path.parent.glob("torch-*.dist-info/RECORD") if self.is_package else ()
        return any("torch/version.py," in _text(record) for record in records)

    @property
    def state(self) -> list[object]:
        """Changes when its files do, and is quick to take."""
        beside = (
            [*self.path.parent.glob("torch-*-info"), *self.path.parent.glob("nvidia*-info")]
            if self.is_package
            else []
        )
        # People patch torch's headers. As text, since there are ten thousand.
        headers = (
            f"{folder}/{name}" for folder, _, names in os.walk(self.path / "include") for name in names
        )
        others = map(str, (*self.path.glob("lib/*"), *self.path.glob("*version*"), *beside))
        return [
            (path, (status := os.stat(path)).st_size, status.st_mtime_ns)
            for path in sorted((*headers, *others))
            if os.path.exists(path)
        ]


def unpacked_at(folder: Path) -> UnpackedTorch:
    """People also name the folder that they unzipped into, or site-packages."""
    for path in (folder, folder / "libtorch", folder / "torch"):
        if (path / "version.py").is_file():
            return UnpackedTorch(path, Identity.from_version_py(_text(path / "version.py")), True)
        if (path / "include").is_dir() and (identity := _identity_of_libtorch(path)):
            return UnpackedTorch(path, identity, False)
    raise UsageError(
        f"{folder} is no unpacked libtorch: it has neither build-version nor torch's headers.",
        "Name the folder that holds lib and include, or a zip or wheel.",
    )


def installed_torch() -> UnpackedTorch:
    import subprocess

    python = active_python()
    listed = subprocess.run([python, "-c", _LIST_SITES], capture_output=True).stdout if python else b""
    if torch := torch_among(map(os.fsdecode, listed.split(b"\0"))):
        return torch
    raise Unavailable(
        f"The version is `installed`, and {f'{python} has no torch' if python else 'there is no python on the PATH'}.",
        "Activate the environment that has torch, or name a version.",
    )


def torch_among(sites: Iterable[str]) -> UnpackedTorch | None:
    packages = (Path(site, "torch").absolute() for site in sites if site)
    return next(
        (unpacked_at(package) for package in packages if os.path.isfile(package / "version.py")), None
    )


def _identity_of_libtorch(path: Path) -> Identity | None:
    """A build of one's own has no build-version, but its headers have the version."""
    stated = _text(path / "build-version").strip()
    headers = "".join(
        _text(path / f"include/torch/{inner}/version.h") for inner in ("csrc/api/include/torch", "headeronly")
    )
    numbers = re.findall(r"#define TORCH_VERSION_(?:MAJOR|MINOR|PATCH) (\d+)", headers)
    if not stated and not numbers:
        return None
    identity = Identity.parse(stated or ".".join(numbers[:3]))
    if identity.label == "cpu" and any(
        (path / "lib" / name).exists() for name in ("libtorch_cuda.so", "torch_cuda.dll")
    ):
        raise UsageError(
            f"{path} is a CUDA build, and does not say for which CUDA.",
            f"Write its version and flavour into {path / 'build-version'}, as in {identity.version}+cu128.",
        )
    return identity


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
