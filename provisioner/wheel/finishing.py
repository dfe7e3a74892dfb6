"""Give a built wheel what the hook would have: its torch requirement, its label and its rpaths."""

from __future__ import annotations

import mmap
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement

from provisioner import libraries
from provisioner.elf.reader import Elf, dynamic_strings, read_elf
from provisioner.errors import IntegrityError, ProvisionError
from provisioner.extension import build_files
from provisioner.extension.guards import stable_abi_target
from provisioner.extension.notes import Notes
from provisioner.extension.target import Target
from provisioner.extension.wheels import Pin, pin_for, report_missing_cuda
from provisioner.report import Reporter
from provisioner.store.cache import Cache
from provisioner.wheel.device_code import checked_code


class Finished(NamedTuple):
    wheel: Path
    requirement: str | None
    architectures: list[str]


def finish(
    wheel: Path,
    target: Target | None,
    workspace: Path,
    exact: str | None,
    gpus: list[int],
    reporter: Reporter,
) -> Finished:
    """`exact` is the one version of torch to allow, as installers know it."""
    notes, tree = Notes(workspace), workspace / "unpacked"
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        has_binaries = any(archive.open(name).read(4) == b"\x7fELF" for name in names)
    if not target and not has_binaries:
        return Finished(wheel, None, [])
    _wheel_tool("unpack", "--dest", tree, wheel)
    (tree,) = tree.iterdir()
    binaries = dict(_binaries(tree))
    architectures = checked_code(binaries, gpus, reporter)
    if not target:
        return Finished(wheel, None, architectures)
    if notes.last("has_kernels") and not notes.last("cuda_checked") and not _has_device_code(tree):
        if not binaries and any(name.endswith(".cu") for name in names):
            reporter.warn("the wheel has its .cu files as data, and nothing that is compiled.")
        else:
            report_missing_cuda("The wheel has no CUDA code", target, reporter)
    # pybind11 modules may leave torch's symbols open, and link nothing.
    users = [path for path, elf in binaries.items() if _links_torch(elf) or _names_torchs_classes(path)]
    stable = notes.last("stable_abi")
    if not users and stable is None:
        return Finished(wheel, None, architectures)
    if stable is None:
        stable = [_stable_abi_by_cmake(Path(target.folder), users)]
    pin = pin_for(target, [(each[0], each[1]) if each else None for each in stable])
    if exact:
        pin = Pin(f"torch==={exact}", f"torch{target.version}{target.flavour}")
    requirement = pin.requirement if target.runtime == "torch" else None
    if requirement:
        _require(tree, requirement, target, reporter)
        private = [
            str(folder)
            for folder in (workspace.parent, Cache(target.settings.cache_dir).root, *notes.all("real_torch"))
        ]
        for path, elf in binaries.items():
            _mend_rpath(path, elf, tree, private, notes.last("site_folders") or {})
    if exact or target.label_origin:
        _label(tree, pin.label)
    (workspace / "finished").mkdir()
    _wheel_tool("pack", "--dest-dir", workspace / "finished", tree)
    return Finished(next((workspace / "finished").iterdir()), requirement, architectures)


def _wheel_tool(*arguments: str | Path) -> None:
    result = subprocess.run([sys.executable, "-I", "-m", "wheel", *arguments], capture_output=True, text=True)
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2]
        raise IntegrityError(f"The project's wheel is not sound: {reason}", "Report it to the project.")


def _files(tree: Path, *starts: bytes) -> Iterator[Path]:
    for path in filter(Path.is_file, tree.rglob("*")):
        with open(path, "rb") as file:
            if file.read(8).startswith(starts):
                yield path


def _binaries(tree: Path) -> Iterator[tuple[Path, Elf]]:
    for path in _files(tree, b"\x7fELF"):
        try:
            if (elf := read_elf(path)).strings[1]:
                yield path, elf
        except IntegrityError:  # Test data, or a GPU's code.
            continue


def _has_device_code(tree: Path) -> bool:
    for path in _files(tree, b"\x7fELF", b"!<arch>"):
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data.find(b".nv_fatbin\0") >= 0 or data.find(b"__nv_relfatbin\0") >= 0:
                return True
    return any(path.suffix in (".cubin", ".fatbin", ".ptx") for path in tree.rglob("*"))


def _links_torch(elf: Elf) -> bool:
    return any(libraries.stem(name) in (*libraries.TORCH, "torch_python") for name in elf.needed)


def _names_torchs_classes(path: Path) -> bool:
    return (
        re.search(rb"\0_ZNK?(2at|3c10|5torch(?!6stable|10headeronly))\d", dynamic_strings(path)) is not None
    )


def _stable_abi_by_cmake(project: Path, users: list[Path]) -> tuple[int, int] | None:
    """A CMake file may name a target for only some of its libraries, so their symbols must agree."""
    found = re.search(r"TORCH_TARGET_VERSION=(0[xX]0[2-9][0-9a-fA-F]{14})", build_files.cmake_text(project))
    if not found or any(map(_names_torchs_classes, users)):
        return None
    return stable_abi_target([f"-D{found[0]}"])


def _require(tree: Path, requirement: str, target: Target, reporter: Reporter) -> None:
    file = next(tree.glob("*.dist-info")) / "METADATA"
    head, body = _sections(file)
    given = [line.strip() for line in re.findall(r"(?mi)^Requires-Dist:(.*)", head)]
    for text in given:
        try:
            theirs = Requirement(text)
        except InvalidRequirement:
            continue
        build = f"{target.version}+{target.flavour}"
        if (
            theirs.name.lower() == "torch"
            and not theirs.marker
            and not theirs.specifier.contains(build, True)
        ):
            reporter.warn(
                f"the project requires {theirs} and was built for {build}, so only `pip install --no-deps` "
                "will take its wheel. Choose a torch that it supports."
            )
    if requirement not in given:
        _write(file, f"{head}\nRequires-Dist: {requirement}", body)


def _label(tree: Path, label: str) -> None:
    folder = next(tree.glob("*.dist-info"))
    head, body = _sections(folder / "METADATA")
    version = re.findall(r"(?mi)^Version: *(\S+)", head)[0]
    if version.endswith(label):
        return
    version = f"{version}{'.' if '+' in version else '+'}{label}"
    _write(folder / "METADATA", re.sub(r"(?mi)^Version:.*", f"Version: {version}", head, count=1), body)
    for each in (folder, folder.with_suffix(".data")):
        if each.exists():
            each.rename(tree / f"{folder.name.partition('-')[0]}-{version}{each.suffix}")


def _sections(metadata: Path) -> tuple[str, str]:
    head, _, body = metadata.read_text(encoding="utf-8", errors="surrogateescape").partition("\n\n")
    return head.rstrip("\n"), body


def _write(metadata: Path, head: str, body: str) -> None:
    metadata.write_text(
        f"{head}\n\n{body}" if body else f"{head}\n", encoding="utf-8", errors="surrogateescape"
    )


def _mend_rpath(path: Path, elf: Elf, tree: Path, private: list[str], site_folders: dict[str, str]) -> None:
    """CMake names the folders that it linked from, which hold stubs or end with the build."""
    before = list(elf.rpath if elf.runpath is None else elf.runpath)
    roots = [Path(root).resolve() for root in private]
    after = [
        folder
        for folder in before
        if folder.startswith("$")
        or (os.path.isabs(folder) and not any(_is_below(Path(folder), root) for root in roots))
    ]
    if _links_torch(elf) and not path.relative_to(tree).parts[0].endswith(".data"):
        site = "$ORIGIN" + "/.." * (len(path.relative_to(tree).parts) - 1)
        linked = filter(None, (_site_folder(name, site_folders) for name in elf.needed))
        after = list(dict.fromkeys([*after, *(f"{site}/{folder}" for folder in ("torch/lib", *linked))]))
    has_siblings = any((path.parent / name).is_file() for name in elf.needed)
    if after != before and has_siblings and "$ORIGIN" not in after:
        after.insert(0, "$ORIGIN")  # The project's own libraries, which CMake found in its build folder.
    if after == before:
        return
    patchelf = shutil.which("patchelf", path=sysconfig.get_path("scripts")) or shutil.which("patchelf")
    if not patchelf:
        raise ProvisionError(f"The rpath of {path.name} needs mending.", "Install patchelf.")
    path.chmod(path.stat().st_mode | 0o200)
    change = ["--force-rpath", "--set-rpath", ":".join(after)] if after else ["--remove-rpath"]
    result = subprocess.run([patchelf, *change, path], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise ProvisionError(f"patchelf cannot change {path.name}: {result.stderr.strip()}", "Report it.")


def _site_folder(library: str, site_folders: dict[str, str]) -> str | None:
    """Where pip puts it. From CUDA 13 on, the libraries that torch does not use lie beside the others."""
    component, runtime = libraries.component_of_library(library), site_folders.get("cudart", "")
    if component in libraries.NOT_TORCHS and runtime:
        return runtime.replace("cuda_runtime", component)
    return site_folders.get(libraries.stem(library))


def _is_below(folder: Path, root: Path) -> bool:
    """By its name or by where it leads: the toolkit that a build sees may be made of links."""
    return folder.is_relative_to(root) or folder.resolve().is_relative_to(root)
