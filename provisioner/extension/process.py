"""The one answer that a setup.py process works with, asked for when it is first needed."""

from __future__ import annotations

import os
import pickle
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from provisioner.emit.flags import BuildFlags
from provisioner.errors import ProvisionError
from provisioner.extension import service
from provisioner.extension.nvcc import Nvcc, users_nvcc
from provisioner.extension.service import Installed, Target, reporter
from provisioner.store.cache import in_use

# Set by our backend while it makes an sdist, which must make no request.
MAKING_SDIST = "_PROVISION_MAKING_SDIST"
# Set wherever `import torch` would give our stand-in, whether or not setup.py gets that far.
STAND_IN = "_PROVISION_STAND_IN"
# Set by `provision wheel`: where the environment that it builds for keeps its packages.
TARGET_SITES = "_PROVISION_TARGET_SITES"

# For a Python that setup.py starts, perhaps in another folder: its parent's target and stage.
_INHERITED = "_PROVISION_PARENT"

_locks = ExitStack()  # Held until the process ends.
_targets: list[Target] = []


def is_only_describing() -> bool:
    """Whether setuptools was started for metadata or an sdist, when no archive may be downloaded."""
    if parent := _from_parent():
        return parent[1]
    words = sys.argv[1:]
    describes = {
        "egg_info",
        "dist_info",
        "sdist",
        "clean",
        "--name",
        "--version",
        "--help",
        "--help-commands",
    }
    builds = ("build", "bdist", "install", "develop", "editable_wheel")
    return not describes.isdisjoint(words) and not any(word.startswith(builds) for word in words)


def target(cuda_required: bool | None = None) -> Target:
    """Before the extensions are known, CUDA is taken to be required if the project has .cu files."""
    if parent := _from_parent():
        return parent[0]
    if not _targets:
        required = has_cuda_sources() if cuda_required is None else cuda_required
        may_request = not os.environ.get(MAKING_SDIST) and not (is_only_describing() and "sdist" in sys.argv)
        _targets.append(service.ask("target", installed_torch(), required, may_request))
    return _targets[0]


def share_with_children() -> None:
    os.environ[_INHERITED] = pickle.dumps((target(), is_only_describing())).hex()


def _from_parent() -> tuple[Target, bool] | None:
    text = os.environ.get(_INHERITED)
    return pickle.loads(bytes.fromhex(text)) if text else None


@cache
def flags(*, with_nvcc: bool = False) -> BuildFlags:
    result: BuildFlags = service.ask("flags", target(), with_nvcc)
    for tree in filter(None, (result.prefix, result.cuda_home)):
        _locks.enter_context(in_use(tree))
    return result


@cache
def nvcc() -> Nvcc:
    flavour = target().flavour
    found, why_not = (None, "the settings ask for it") if target().settings.nvcc else users_nvcc(flavour)
    if found:
        reporter.note(f"using nvcc {found.release} from {found.home}, which matches {flavour}")
        return found
    home = flags(with_nvcc=True).cuda_home
    assert home
    reporter.note(f"using our nvcc for {flavour}, because {why_not}")
    return Nvcc.at(home / "bin/nvcc", home)


@cache
def installed_torch() -> Installed | None:
    # pip's isolation hides the environment from sys.path, but not from sysconfig.
    visible = [*sys.path, sysconfig.get_path("platlib"), sysconfig.get_path("purelib"), *_uvs_target_sites()]
    for site in os.environ[TARGET_SITES].split(os.pathsep) if TARGET_SITES in os.environ else visible:
        file = Path(site, "torch/version.py")
        if os.path.isfile(file):
            text = file.read_text(encoding="utf-8", errors="replace")
            if found := re.search(r"""(?m)^__version__ = ['"]([^+'"]+)\+?(\w*)""", text):
                cuda = re.search(r"""(?m)^cuda\b.*['"](\d+)\.(\d)""", text)
                other = found[2] if found[2].startswith(("rocm", "xpu")) else "cpu"
                flavour = (
                    f"cu{cuda[1]}{cuda[2]}" if cuda else found[2] if found[2].startswith("cu") else other
                )
                return Installed(Path(site).absolute(), found[1], flavour)
    return None


def _uvs_target_sites() -> list[str]:
    """uv tells a build nothing of where it installs, so look as it does: activated, .venv, the system."""
    if "UV" not in os.environ:
        return []
    activated = (Path(folder).parent for folder in os.get_exec_path())
    above = (folder / ".venv" for folder in (Path.cwd(), *Path.cwd().parents))
    environments = (
        root
        for root in (*activated, *above)
        if root != Path(sys.prefix) and os.path.isfile(root / "pyvenv.cfg")
    )
    return [
        str(site) for site in next(environments, Path(sys.base_prefix)).glob("lib/python3*/site-packages")
    ]


@cache
def has_cuda_sources() -> bool:
    for folder, subfolders, files in os.walk("."):
        if any(name.endswith(".cu") for name in files):
            return True
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith(".")
            and name != "build"
            and not os.path.exists(f"{folder}/{name}/pyvenv.cfg")
        ]
    return False


@contextmanager
def ending_setup_on_error() -> Iterator[None]:
    """End as setuptools does for its own errors: with the message, and no traceback."""
    try:
        yield
    except ProvisionError as error:
        raise SystemExit(f"error: {error}") from None
