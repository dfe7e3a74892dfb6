"""Kernel locks. They end with their process, so a crash leaves nothing to clean up."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    """False if someone else holds it. On a file system without locks every attempt succeeds."""
    import fcntl  # Not at the top, so that Windows gets as far as being told that it is not supported.

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (
            *_NO_LOCKS,
            errno.EBADF,
        ):  # NFS has no exclusive lock for one who may only read.
            raise
    return True


def locks_work(folder: Path) -> bool:
    import fcntl

    probe = folder / f"probe-{os.urandom(8).hex()}.lock"
    with open(probe, "wb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in _NO_LOCKS
        finally:
            probe.unlink(missing_ok=True)
    return True


def open_locked(path: Path, flags: int, *, shared: bool, waiting: Callable[[], None] = lambda: None) -> int:
    """Open and lock the file that is at `path` now. `waiting` is called while it is busy, and may raise."""
    while True:
        descriptor = os.open(path, flags, 0o666)
        try:
            while not try_lock(descriptor, shared=shared):
                waiting()
                time.sleep(0.05)
            # The last holder may have removed the file, and a lock on that one excludes nobody.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    return descriptor
        except BaseException as error:
            os.close(descriptor)
            if not isinstance(error, OSError) or error.errno != errno.ESTALE:  # How NFS says "removed".
                raise
        else:
            os.close(descriptor)


@contextmanager
def exclusive(path: Path, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    # NFS grants an exclusive lock only to a descriptor that is open for writing.
    descriptor = open_locked(path, os.O_RDWR | os.O_CREAT, shared=False, waiting=waiting)
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        os.close(descriptor)


@contextmanager
def if_unused(path: Path, *, only_looking: bool = False) -> Iterator[bool]:
    """Whether nobody holds a lock on `path`. If so, nobody gets one until the block ends."""
    try:
        descriptor = os.open(
            path, os.O_RDONLY if only_looking and not os.access(path, os.W_OK) else os.O_RDWR
        )
    except FileNotFoundError:
        yield True
        return
    try:
        yield try_lock(descriptor)
    finally:
        os.close(descriptor)


def once(action: Callable[[], None]) -> Callable[[], None]:
    pending = [action]
    return lambda: pending.pop()() if pending else None
