"""Keep earlier builds out of one whose backend compiles in the project's own folder.

make and ninja trust what lies there by its time, and CMake trusts the settings that it finds.
"""

from __future__ import annotations

import filecmp
import os
import re
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from provisioner.extension.project import may_build_above, runs_cmake
from provisioner.toolchain.compilers import output_of

_COMPILED = re.compile(r".*\.(o|a|so(\.\d+)*|dylib|cubin|fatbin|ptx)")
_SETTINGS, _ASIDE = "CMakeCache.txt", "CMakeCache.txt.set-aside"
_LONG_AGO = 315619200 * 10**9  # 1980, before which a zip cannot hold a file.
# Environments and caches, ours among them, by their names and by what they hold.
_NOT_THE_BUILDS = re.compile(r"\.(git|hg|svn|cache|local)|(site|dist)-packages|provision-(v1|hooks-\d+)")
_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


def reach_of(project: Path) -> Path:
    """Its folder or, where it may run make or CMake above that, its repository."""
    above = (folder for folder in project.resolve().parents if folder != Path.home())
    repository = next((folder for folder in above if (folder / ".git").exists()), None)
    return (
        repository if repository and not (project / ".git").exists() and may_build_above(project) else project
    )


@contextmanager
def hidden_in(project: Path, *, is_fresh: bool) -> Iterator[set[Path]]:
    """What was compiled before looks out of date until the block ends, and what the block compiles is removed.

    What git tracks, or a fresh sdist brings, is source and is left alone. Once the block has ended, the set
    that it gives has the earlier files which the build did not make again.
    """
    reach, started = project if is_fresh else reach_of(project), time.time_ns() - 10**9
    known = set(_paths(reach))
    for aside in [path for path in known if path.name == _ASIDE]:  # From a run that was killed.
        known.add(_put_back(aside))
    compiled = {path for path in known if _COMPILED.fullmatch(path.name) and path.is_file() and not is_fresh}
    if compiled:
        compiled -= {reach / name for name in output_of("git", "-C", reach, "ls-files", "-z")[1].split("\0")}
    times = {status.st_ino: status for status in map(os.lstat, compiled)}  # By inode, as a file may be moved.
    try:
        for path in known:
            with suppress(OSError):  # What we may not change, the build cannot build again either.
                if path in compiled:
                    os.utime(path, ns=(_LONG_AGO, _LONG_AGO), follow_symlinks=False)
                elif path.name == _SETTINGS and runs_cmake(project):
                    path.rename(path.with_name(_ASIDE))
        yield compiled
    finally:
        compiled &= {path for path in compiled if path.exists() and path.lstat().st_mtime_ns == _LONG_AGO}
        for path in list(_paths(reach)):
            with suppress(OSError):
                if path.name == _ASIDE:
                    _put_back(path)
                elif path.name == _SETTINGS or _COMPILED.fullmatch(path.name):
                    now = path.lstat()
                    if now.st_mtime_ns == _LONG_AGO and (old := times.get(now.st_ino)):
                        os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns), follow_symlinks=False)
                    elif path not in known and now.st_mtime_ns >= started:
                        _remove(path, known, project)


def taken_as_it_was(files: Collection[Path], earlier: set[Path]) -> list[Path]:
    """Those of the `earlier` files of which a wheel's `files` have a copy."""
    by_name = {file.name: file for file in files}
    named = (path for path in sorted(earlier) if path.name in by_name and path.exists())
    return [path for path in named if filecmp.cmp(path, by_name[path.name], shallow=False)]


def _paths(root: Path) -> Iterator[Path]:
    """Of links to folders, only one that is named like a build folder is followed."""
    seen = set()
    for folder, subfolders, files in os.walk(root, followlinks=True):
        seen.add(os.path.realpath(folder))
        yield from (Path(folder, name) for name in (*subfolders, *files))
        subfolders[:] = [
            name
            for name in subfolders
            if not _NOT_THE_BUILDS.fullmatch(name)
            and not any(os.path.exists(f"{folder}/{name}/{mark}") for mark in _MARKS)
            and (not os.path.islink(path := f"{folder}/{name}") or "build" in name)
            and os.path.realpath(path) not in seen
        ]


def _remove(path: Path, known: set[Path], project: Path) -> None:
    """Nothing outside the project is removed. The next run makes it look old."""
    if not path.parent.resolve().is_relative_to(project.resolve()):
        return
    is_new_folder = path.parent not in known and not path.parent.samefile(project)
    if path.name == _SETTINGS and is_new_folder and not path.with_name("CMakeLists.txt").exists():
        shutil.rmtree(path.parent)
    else:
        path.unlink()


def _put_back(aside: Path) -> Path:
    settings = aside.with_name(_SETTINGS)
    was_used = settings.exists()
    aside.replace(settings)
    if was_used:  # So that the user's next build generates its own rules again.
        settings.touch()
    return settings
