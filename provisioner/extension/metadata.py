"""Give a wheel the torch requirement and the label of the build that it is for.

Our entry point calls `wrap_commands`, since build_ext runs too late for this.
"""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from provisioner.errors import ProvisionError
from provisioner.extension import build_files, context, process, service
from provisioner.extension.classes import CppExtension, stable_abi_of, wants_cuda
from provisioner.extension.command import BuildExtension
from provisioner.extension.context import reporter
from provisioner.extension.wheels import pin_for, refuse_stubs, report_missing_cuda
from provisioner.system.turns import turn_at

_MAKES_METADATA = {"dist_info", "bdist_wheel", "editable_wheel", "install", "develop"}


def wrap_commands(distribution: Any) -> None:
    run_commands = distribution.run_commands
    if run_commands.__module__ == __name__:  # The environment of a real torch may have our entry point too.
        return

    def run_with_metadata() -> None:
        # By now the command line and pyproject.toml have been read.
        ours = [module for module in distribution.ext_modules or () if isinstance(module, CppExtension)]
        with process.ending_setup_on_error():
            if context.current().unmodified and not process.is_only_describing():
                _require_cuda_code(distribution)
            if ours:
                _use_our_command(distribution)
            if context.current().workspace:
                _tell_provision_wheel(distribution, ours)
            elif ours:
                _adjust(distribution, ours)
            with _turn(distribution) if ours and not context.current().workspace else nullcontext():
                run_commands()
            for command, _, path in distribution.dist_files if ours else ():
                if command == "bdist_wheel":
                    refuse_stubs(Path(path))

    distribution.run_commands = run_with_metadata


@contextmanager
def _turn(distribution: Any) -> Iterator[None]:
    """Builds of one folder share its build/, where an interrupted one also leaves the files of its wheel."""
    with turn_at(Path.cwd(), reporter):
        if "bdist_wheel" in distribution.commands:
            base = distribution.get_option_dict("build").get("build_base", ("", "build"))[1]
            for staging in Path(base).glob("bdist.*/wheel"):
                shutil.rmtree(staging)
        yield


def _use_our_command(distribution: Any) -> None:
    """Torch's extensions carry their include folders, so some projects never name its command."""
    theirs = distribution.cmdclass.get("build_ext", BuildExtension)
    if not issubclass(theirs, BuildExtension):
        is_plain = issubclass(BuildExtension, theirs)
        theirs = BuildExtension if is_plain else type(theirs.__name__, (theirs, BuildExtension), {})
    distribution.cmdclass["build_ext"] = theirs


def _tell_provision_wheel(distribution: Any, ours: list[CppExtension]) -> None:
    """It changes the finished wheel, which works for static metadata too."""
    torchs = [each for each in distribution.ext_modules or () if "c10" in getattr(each, "libraries", ())]
    if (extensions := [*ours, *torchs]) and not process.is_only_describing():
        context.leave_note("target", vars(process.target(any(map(wants_cuda, extensions)))))
        context.leave_note("stable_abi", [stable_abi_of(extension) for extension in extensions])


def _adjust(distribution: Any, extensions: list[CppExtension]) -> None:
    if _MAKES_METADATA.isdisjoint(distribution.commands):
        # An sdist must mark its requirements as dynamic, or installers would trust them for the wheel.
        is_dynamic = "sdist" in distribution.commands and "dependencies" not in service.ask(
            service.static_metadata
        )
        if is_dynamic and service.ask(service.runtime) == "torch":
            _add_requirement(distribution, "torch")
        return
    target = process.target(any(map(wants_cuda, extensions)))
    static = service.ask(service.static_metadata)
    requirement, label = pin_for(target, [stable_abi_of(extension) for extension in extensions])
    if target.runtime == "torch":
        if "dependencies" not in static:
            _add_requirement(distribution, requirement)
        elif not any(_says_as_much(given, requirement) for given in static["dependencies"] or ()):
            reporter.warn(
                f"the wheel should require {requirement}, but static [project] dependencies leave no room for "
                'it. Add "dependencies" to `dynamic`, and give them as install_requires in setup().'
            )
    if target.label_origin:
        _add_label(distribution, target.label_origin, label, "version" in static)


def _says_as_much(given: str, requirement: str) -> bool:
    return re.match(re.escape(requirement.removesuffix(".*")) + r"\b", "".join(given.split())) is not None


def _add_requirement(distribution: Any, requirement: str) -> None:
    requirements = [*(distribution.install_requires or ()), requirement]
    distribution.install_requires = distribution.metadata.install_requires = list(dict.fromkeys(requirements))


def _add_label(distribution: Any, origin: str, label: str, is_static: bool) -> None:
    if is_static:
        raise ProvisionError(
            f"local-label (from {origin}) cannot change a static [project] version.",
            'Add "version" to `dynamic`, and give it in setup().',
        )
    version = distribution.get_version()
    if not version.endswith(label):
        distribution.metadata.version = f"{version}{'.' if '+' in version else '+'}{label}"


def _require_cuda_code(distribution: Any) -> None:
    """A setup.py written for torch may look for a GPU in its own way, and quietly leave CUDA out."""
    if not process.has_cuda_sources():
        return
    extensions, now = distribution.ext_modules or (), context.current()
    if now.workspace and not (now.target or build_files.means_to_compile_cuda(Path.cwd())):
        return  # The .cu files are data.
    if not (target := process.target()).flavour.is_cuda:
        return
    context.leave_note("target", vars(target))
    context.leave_note("has_kernels", True)
    if not any(map(wants_cuda, extensions)):
        # Something else builds it, such as CMake, and only the finished wheel can tell.
        if any(not extension.sources for extension in extensions) or (
            now.workspace and (not extensions or build_files.runs_cmake(Path.cwd()))
        ):
            return
        report_missing_cuda("setup.py builds no CUDA code", target, reporter)
    context.leave_note("cuda_checked", True)
