"""Keep earlier builds out of one whose backend compiles in the project's own folder.

make and ninja trust what lies there by its time, and CMake trusts the settings that it finds.
"""

from __future__ import annotations

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from provisioner.extension.project import project_files, runs_cmake

_COMPILED = re.compile(r".*\.(o|a|so(\.\d+)*|dylib|cubin|fatbin|ptx)")
_SETTINGS, _ASIDE = "CMakeCache.txt", "CMakeCache.txt.set-aside"
_LONG_AGO = 315619200 * 10**9  # 1980, before which a zip cannot hold a file.


@contextmanager
def hidden_in(project: Path) -> Iterator[None]:
    """What was compiled before looks out of date until the block ends, and what the block compiles is removed."""
    files = list(project_files(project, with_build_folders=True))
    folders = {parent for file in files for parent in file.parents}
    for aside in (file for file in files if file.name == _ASIDE):  # From a run that was killed.
        _put_back(aside)
    settings = {file.with_name(_SETTINGS) for file in files if file.name in (_SETTINGS, _ASIDE)}
    compiled = {file for file in files if _COMPILED.fullmatch(file.name)}
    # By inode, since a file may be moved meanwhile.
    before, started = {status.st_ino: status for status in map(os.lstat, compiled)}, time.time_ns() - 10**9
    try:
        # What we may not change, the build cannot build again either.
        for file in compiled:
            with suppress(OSError):
                os.utime(file, ns=(_LONG_AGO, _LONG_AGO), follow_symlinks=False)
        for file in settings if settings and runs_cmake(project) else ():
            with suppress(OSError):
                file.rename(file.with_name(_ASIDE))
        yield
    finally:
        for file in list(project_files(project, with_build_folders=True)):
            with suppress(OSError):
                if file.name == _ASIDE:
                    _put_back(file)
                elif file.name == _SETTINGS and file not in settings:
                    is_only_for_building = (
                        file.parent not in folders and not file.with_name("CMakeLists.txt").exists()
                    )
                    shutil.rmtree(file.parent) if is_only_for_building else file.unlink()
                elif _COMPILED.fullmatch(file.name):
                    now = file.lstat()
                    if now.st_mtime_ns == _LONG_AGO and (old := before.get(now.st_ino)):
                        os.utime(file, ns=(old.st_atime_ns, old.st_mtime_ns), follow_symlinks=False)
                    elif now.st_mtime_ns >= started and file not in compiled:
                        file.unlink()


def _put_back(aside: Path) -> None:
    settings = aside.with_name(_SETTINGS)
    was_used = settings.exists()
    aside.replace(settings)
    if was_used:  # So that the user's next build generates its own rules again.
        settings.touch()
