"""Whether the host's own compiler can build against a prefix. The compilers are asked: they know their limits."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from provisioner.emit.flags import BuildFlags
from provisioner.model.plan import short_hash
from provisioner.store.cache import replace_text

# The oldest gcc that torch's headers compile with, by their C++ standard.
_OLDEST_GCC = {17: 9, 20: 11}


def is_users_choice() -> bool:
    return any(os.environ.get(name, "").strip() for name in ("CXX", "CC", "CUDAHOSTCXX", "NVCC_CCBIN"))


def why_unfit(flags: BuildFlags, nvcc: Path | None) -> str | None:
    """In words that follow "because". nvcc's trial takes a second, so the cache keeps its result."""
    compiler = shutil.which("c++")
    if compiler is None:
        return "this host has no C++ compiler"
    programs = [
        (os.path.realpath(each), os.stat(each).st_mtime_ns) for each in (Path(compiler), nvcc) if each
    ]
    key = short_hash([programs, flags.cxx_standard, os.confstr("CS_GNU_LIBC_VERSION")])
    verdict = flags.prefix.parents[1] / "hooks" / f"host-{key}.txt"
    if reason := _too_old(compiler, flags.cxx_standard):  # Quick, and a package of headers may mend it.
        return reason
    with suppress(OSError):
        return verdict.read_text(encoding="utf-8") or None
    reason = _refused_by(nvcc, compiler) if nvcc else None
    with suppress(OSError):
        verdict.parent.mkdir(exist_ok=True)
        replace_text(verdict, reason or "")
    return reason


def _too_old(compiler: str, standard: int) -> str | None:
    result = _run(compiler, f"-std=c++{standard}", "-dM", "-E", "-xc++", "-include", "cstddef", os.devnull)
    gcc = None if "__clang__" in result.stdout else re.search(r"#define __GNUC__ (\d+)", result.stdout)
    if result.returncode or (gcc and int(gcc[1]) < _OLDEST_GCC.get(standard, max(_OLDEST_GCC.values()))):
        return f"this host's compiler cannot compile torch's C++{standard}"
    return None


def _refused_by(nvcc: Path, compiler: str) -> str | None:
    with tempfile.TemporaryDirectory(prefix="provision-") as folder:
        # Through links, since nvcc passes its own path through a shell.
        Path(folder, "cuda").symlink_to(nvcc.parents[1])
        Path(folder, "empty.cu").touch()
        said = _run(
            f"cuda/{nvcc.parent.name}/{nvcc.name}", "-ccbin", compiler, "-c", "empty.cu", cwd=folder
        ).stdout
    if limit := re.search(r"gcc versions later than (\d+)", said):
        return f"this nvcc works with gcc up to {limit[1]}, and the host's is newer"
    if re.search(r"\b(cospi|sinpi|rsqrt)f?\b", said):
        return "the math headers of this nvcc clash with the host's glibc"
    # Any other failure is not known to be the host's, and is told where the build meets it.
    return (
        "this nvcc refuses the host's compiler"
        if re.search(r"unsupported \w+ version|/include/c\+\+/.*error", said)
        else None
    )


def _run(*command: str, cwd: str | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
