"""The disposable tree of CMake and pkg-config files. It is named by its content, so fixes reach old prefixes."""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from pathlib import Path

from provisioner.emit import cmake, formats
from provisioner.emit.flags import BuildFlags
from provisioner.errors import ProvisionError
from provisioner.plan import short_hash
from provisioner.report import Reporter
from provisioner.store.cache import Cache, replace_text


def hook_tree(flags: BuildFlags, cache: Cache, reporter: Reporter) -> Path:
    if flags.can_run:
        flags.link_args()  # What the loader cannot carry stops every hook.
    files = {}
    for render in (
        cmake.package_files,
        lambda flags: {"lib/pkgconfig/libtorch.pc": formats.pkg_config(flags) + "\n"},
    ):
        try:
            files.update(render(flags))
        except ProvisionError as error:  # One format's limit need not stop a build that uses another.
            reporter.warn(str(error).splitlines()[0])
    name = f"{flags.prefix.name}-{short_hash(files)}"
    try:
        return _write(cache.hooks / name, files)
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
            raise
    return _write(_private_folder() / name, files)


def _write(tree: Path, files: dict[str, str]) -> Path:
    for path, text in files.items():
        with suppress(FileNotFoundError):
            if (tree / path).read_text(encoding="utf-8", errors="surrogateescape") == text:
                continue
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        replace_text(tree / path, text)
    return tree


def _private_folder() -> Path:
    """For a read-only cache. The path must be stable, since CMake's build folders remember it."""
    import tempfile

    folder = Path(tempfile.gettempdir(), f"provision-hooks-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise ProvisionError(
            f"{folder} is open to other users.", "Remove it, or set TMPDIR to a folder of yours."
        )
    return folder
