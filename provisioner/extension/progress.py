"""Follow a build's output: all of it goes to a log, and a person sees how far it is and why it failed."""

from __future__ import annotations

import os
import queue
import re
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

# ninja counts steps. CMake's Makefiles give only a percentage.
_STEP = re.compile(r"(\[\d+/\d+\]|\[ *\d+%\]) (?!Built target)(.*)")
_SOURCE = re.compile(r"[^\s'\"]+\.(?:cu|cpp|cc|cxx|c)\b(?!\.o\.d)")
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_ERROR = re.compile(
    r"\S.*(?::\d+|\(\d+\)|<command-line>): (?:fatal |catastrophic |internal compiler )?error\b.*"
    r"|(?:nvcc|ptxas|nvlink|fatbinary)\b.*\b(?:fatal|error) *:.*"
    r"|\S*(?:cc1\w*|\+\+|cc|clang)(?:-\d+)?: (?:fatal )?error: .*"
    r"|\S*\bld(?:\.\w+)?: (?:cannot |error: ).*|.*: (?:undefined reference to|multiple definition of) .*"
    r"|CMake Error.*"
)
_QUIET_SECONDS = 60.0


class Watch:
    """Runs the commands of one build. `show` gets lines of progress, and `hear` every line."""

    def __init__(
        self, log: Path, show: Callable[[str], None], hear: Callable[[str], None] = lambda line: None
    ) -> None:
        self.log, self._show, self._hear = log, show, hear
        self._started = self._shown = time.monotonic()
        self._command_start = 0
        self._done = ""
        log.write_bytes(b"")

    def run(
        self, command: Sequence[str], environment: Mapping[str, str], cwd: str | Path | None = None
    ) -> int:
        self._command_start, self._done = self.log.stat().st_size, ""
        with open(self.log, "ab", buffering=0) as log:
            process = subprocess.Popen(
                command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
            try:
                for line in _lines_of(process):
                    if line is not None:
                        log.write(line)
                        self._read(_text(line))
                    elif time.monotonic() - self._shown >= _QUIET_SECONDS:
                        self._say(f"{self._done} still working".lstrip())
            except BaseException:
                process.terminate()
                raise
            finally:
                process.wait()
        return process.returncode

    def lines(self) -> Iterator[str]:
        """What the last command printed."""
        with open(self.log, "rb") as log:
            log.seek(self._command_start)
            yield from map(_text, log)

    def keep_log(self, name: str) -> Path:
        """A copy that outlives the build's temporary folder."""
        plain = re.sub(r"[^\w.+-]+", "_", name)[-60:].strip("._") or "build"
        descriptor, path = tempfile.mkstemp(prefix=f"provision-{plain}-", suffix=".log")
        os.close(descriptor)
        return Path(shutil.copyfile(self.log, path))

    def _read(self, line: str) -> None:
        self._hear(line)
        if step := _STEP.match(line):
            self._done, subject = step.groups()
            if len(subject) > 100:  # A whole command, or a long path.
                subject = os.path.basename((_SOURCE.findall(subject) or subject.split())[-1])[:100]
            self._say(f"{self._done} {subject}".rstrip())

    def _say(self, text: str) -> None:
        self._shown = time.monotonic()
        minutes, seconds = divmod(int(self._shown - self._started), 60)
        self._show(f"{minutes}:{seconds:02} {text}")


def is_step(line: str) -> bool:
    return _STEP.match(line) is not None


def first_error(lines: Iterable[str]) -> str | None:
    """A compiler's, linker's or CMake's first error, with the indented lines that show its place."""
    remaining = iter(lines)
    for line in remaining:
        if _ERROR.fullmatch(line[:2000]):
            kept = [line]
            for more in islice(remaining, 10):
                if more[:1].strip():
                    break
                kept.append(more)
            return "\n".join(each[:400] for each in kept if each.strip())
    return None


def last_words(lines: Iterable[str], count: int = 12) -> str:
    return "\n".join([line[:400] for line in lines if line.strip()][-count:])


def _lines_of(process: subprocess.Popen[bytes]) -> Iterator[bytes | None]:
    """None for each quiet second. A server that the build started may hold the pipe open for good."""
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read() -> None:
        assert process.stdout
        with process.stdout:
            for line in process.stdout:
                lines.put(line)
        lines.put(b"")

    threading.Thread(target=read, daemon=True).start()
    while True:
        had_ended = process.poll() is not None
        try:
            if not (line := lines.get(timeout=1)):
                return
            yield line
        except queue.Empty:
            if had_ended:
                return
            yield None


def _text(line: bytes) -> str:
    return _COLOUR.sub("", line.decode(errors="replace")).rstrip()
