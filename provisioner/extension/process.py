"""The one answer that a setup.py process works with, asked for when it is first needed."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from provisioner.emit.environment import applied, compiler_variables
from provisioner.emit.flags import BuildFlags, build_flags
from provisioner.errors import ProvisionError
from provisioner.extension import build_files, context, service
from provisioner.extension.context import reporter
from provisioner.extension.nvcc import Nvcc, users_nvcc
from provisioner.extension.target import Target
from provisioner.store.cache import in_use
from provisioner.store.facts import read_facts

_DESCRIBING = {"egg_info", "dist_info", "sdist", "clean", "--name", "--version", "--help", "--help-commands"}
_BUILDING = ("build", "bdist", "install", "develop", "editable_wheel")

_locks = ExitStack()  # Held until the process ends.
_targets: list[Target] = []
_gcc_homes: list[int] = []  # The lock on our gcc, once it is in use.


def is_only_describing() -> bool:
    """Whether setuptools was started for metadata or an sdist, when no archive may be downloaded."""
    if (parents := context.current().only_describing) is not None:
        return parents
    return not _DESCRIBING.isdisjoint(sys.argv[1:]) and not any(
        word.startswith(_BUILDING) for word in sys.argv[1:]
    )


def target(cuda_required: bool | None = None) -> Target:
    """Before the extensions are known, CUDA is taken to be required if the project has .cu files."""
    if parents := context.current().target:
        return Target(**parents)
    if not _targets:
        required = has_cuda_sources() if cuda_required is None else cuda_required
        is_sdist = context.current().making_sdist or (is_only_describing() and "sdist" in sys.argv)
        _targets.append(Target(**service.ask(service.target, target_sites(), required, not is_sdist)))
    return _targets[0]


@cache
def flags(*, with_nvcc: bool = False) -> BuildFlags:
    prefix, cuda_home = (
        path and Path(path) for path in service.ask(service.trees, vars(target()), with_nvcc)
    )
    for tree in filter(None, (prefix, cuda_home)):
        _locks.enter_context(in_use(tree))
    facts = read_facts(prefix)
    assert facts
    if not with_nvcc:
        _choose_host_compiler(None)
    return build_flags(prefix, facts, cuda_home)


@cache
def nvcc() -> Nvcc:
    found = _find_nvcc()
    _choose_host_compiler(found.program)
    return found


def _choose_host_compiler(nvcc: Path | None) -> None:
    """Through the usual variables, so that whatever setup.py starts compiles with the same one."""
    if not _gcc_homes and (home := service.ask(service.compiler_home, vars(target()), nvcc and str(nvcc))):
        _gcc_homes.append(_locks.enter_context(in_use(Path(home))))
        os.environ.update(applied(compiler_variables(Path(home))))


def _find_nvcc() -> Nvcc:
    flavour = target().flavour
    found, why_not = (None, "the settings ask for it") if target().nvcc else users_nvcc(flavour)
    if found:
        reporter.note(f"using nvcc {found.release} from {found.home}, which matches {flavour}")
        return found
    home = flags(with_nvcc=True).cuda_home
    assert home
    reporter.note(f"using our nvcc for {flavour}, because {why_not}")
    return Nvcc.at(home / "bin/nvcc", home)


def target_sites() -> list[str]:
    """Where the environment that the build is for keeps its packages."""
    # pip's isolation hides the environment from sys.path, but not from sysconfig.
    visible = [*map(str, sys.path), sysconfig.get_path("platlib"), sysconfig.get_path("purelib")]
    return context.current().target_sites or [*visible, *_uvs_target_sites()]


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


def has_cuda_sources() -> bool:
    return bool(build_files.cuda_sources(Path.cwd()))


@contextmanager
def ending_setup_on_error() -> Iterator[None]:
    """End as setuptools does for its own errors: with the message, and no traceback."""
    try:
        yield
    except ProvisionError as error:
        raise SystemExit(f"error: {error}") from None
