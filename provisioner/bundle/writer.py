"""Write a bundle: whole or not at all, and never over a folder that is not one."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path

from provisioner.bundle.contents import BundleContents
from provisioner.elf.patchelf import find_patchelf, set_rpath
from provisioner.elf.reader import read_elf
from provisioner.errors import ProvisionError
from provisioner.model.versions import dotted
from provisioner.store.cache import in_use
from provisioner.store.manifest import measure, read_manifest
from provisioner.store.writer import require_space
from provisioner.system import host

RECEIPT = "provision-bundle.json"


def write_bundle(contents: BundleContents, folder: Path) -> None:
    if contents.own:
        find_patchelf("A bundle")
    _require_ours(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    sources = {*contents.own.values(), *contents.vendor.values(), *contents.verbatim.values()}
    require_space(folder.parent, sum(path.stat().st_size for path in sources), "The bundle")
    scratch = folder.with_name(f".{folder.name}.{os.urandom(4).hex()}.tmp")
    try:
        for part in ("bin", "lib") if contents.own else ("bin",):
            (scratch / "new" / part).mkdir(parents=True)
        if contents.prefix:
            with in_use(contents.prefix):
                _copy_vendors(contents, contents.prefix, scratch / "new")
        _copy_all_own(contents.own, scratch / "new")
        for place, source in contents.verbatim.items():
            (scratch / "new" / place).parent.mkdir(exist_ok=True)
            (shutil.copy if place.startswith("bin/") else shutil.copyfile)(source, scratch / "new" / place)
        _write_receipt(contents, scratch / "new")
        if folder.exists():
            folder.rename(scratch / "old")
        host.rename(scratch / "new", folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _require_ours(folder: Path) -> None:
    if not folder.exists():
        return
    if os.path.ismount(folder):
        raise ProvisionError(f"{folder} is a mount point, so it cannot be replaced.", "Name a folder in it.")
    try:
        ours = {RECEIPT, *json.loads((folder / RECEIPT).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        ours = set()
    others = sorted(set(_files_in(folder)) - ours) if folder.is_dir() else [folder.name]
    if others or (not ours and any(folder.iterdir())):
        held = f" It holds {others[0]}, which would be lost." if others else ""
        raise ProvisionError(
            f"{folder} is not a bundle as we made it.{held}", "Choose another folder, or remove it."
        )


def _copy_vendors(contents: BundleContents, prefix: Path, root: Path) -> None:
    """Copies, not hard links: whoever strips the bundle must not reach the cache."""
    paths = {source: contents.home_of(source) for source in contents.vendor.values()}
    for source, path in paths.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / path)
    for place, source in contents.vendor.items():
        if place != paths[source]:
            (root / place).parent.mkdir(exist_ok=True)
            (root / place).symlink_to(os.path.relpath(paths[source], os.path.dirname(place)))
    copies = {contents.path_in_prefix(source): root / path for source, path in paths.items()}
    unchecked = set(copies)
    for archive in (read_manifest(prefix) or {}).values():
        taken = unchecked & archive.files.keys()
        unchecked -= {path for path in taken if measure(copies[path]) == archive.files[path]}
        for path in archive.files if taken else ():
            if path.startswith("share/licenses/"):
                copy = root / path.removeprefix("share/")
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(prefix / path, copy)
    if unchecked:
        raise ProvisionError(
            f"{prefix / min(unchecked)} is not as upstream made it.", "Run `provision cache verify --repair`."
        )


def _copy_all_own(own: dict[str, Path], root: Path) -> None:
    """A library's second name is a link, or the loader would take it for another library, with its own state."""
    first_places: dict[Path, str] = {}
    for place, source in own.items():
        first = first_places.setdefault(source.resolve(), place) if place.startswith("lib/") else place
        if first == place:
            _copy_own(source, root / place)
        else:
            (root / place).symlink_to(Path(first).name)


def _copy_own(source: Path, copy: Path) -> None:
    shutil.copy(source, copy)
    copy.chmod(copy.stat().st_mode | 0o200)
    if read_elf(copy).needed:
        set_rpath(copy, ["$ORIGIN/../lib"])


def _write_receipt(contents: BundleContents, root: Path) -> None:
    receipt = {
        "format": 1,
        "glibc": None if contents.glibc is None else dotted(contents.glibc),
        "system_libraries": sorted(contents.system),
        "driver_libraries": sorted(contents.driver),
        "excluded": contents.excluded,
        "included": sorted(contents.included),
        "replaced": contents.replaced,
        "files": sorted(_files_in(root)),
    }
    (root / RECEIPT).write_text(json.dumps(receipt, indent=2) + "\n", encoding="utf-8")


def _files_in(root: Path) -> list[str]:
    return [
        path.relative_to(root).as_posix()
        for path in root.rglob("*")
        if path.is_symlink() or not path.is_dir()
    ]
