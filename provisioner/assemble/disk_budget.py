"""Keep downloads from running far ahead of unpacking."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

# The kernel holds about this much in memory before it writes it out, which for archives is wasted.
BUDGET_BYTES = 1_700_000_000


class DiskBudget:
    def __init__(self) -> None:
        self._bytes = 0
        self._turn, self._room = threading.Lock(), threading.Condition()

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Wait, in order of arrival, until an archive of this size fits. Alone, any does."""
        with self._turn, self._room:
            self._room.wait_for(lambda: not self._bytes or self._bytes + size <= BUDGET_BYTES)
            self._bytes += size
        try:
            yield
        finally:
            with self._room:
                self._bytes -= size
                self._room.notify_all()
