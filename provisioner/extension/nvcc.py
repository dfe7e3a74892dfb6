"""Find an nvcc, and learn before any compile whether it can do the job."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from provisioner.errors import ProvisionError
from provisioner.model.flavour import Flavour


@dataclass(frozen=True)
class Nvcc:
    program: Path
    home: Path
    release: str

    @classmethod
    def at(cls, program: Path, home: Path | None = None) -> Nvcc:
        release = re.search(r"release (\d+\.\d+)", _output(program, "--version"))
        if not release:
            raise ProvisionError(
                f"{program} does not run.", "Set CUDA_HOME to a toolkit that works on this host."
            )
        if home is None:  # What is on the PATH may be a link or a script.
            top = re.search(r"(?m)^#\$ TOP=(.+)", _output(program, "--dryrun", "-E", "-x", "cu", os.devnull))
            home = Path(os.path.normpath(top[1])) if top else program.resolve().parents[1]
            home = home.parents[1] if home.parent.name == "targets" else home
        return cls(program, home, release[1])

    def architectures(self) -> list[int]:
        return sorted(
            {int(number) for number in re.findall(r"compute_(\d+)", _output(self.program, "--list-gpu-arch"))}
        )


def users_nvcc(flavour: Flavour) -> tuple[Nvcc | None, str]:
    """The user's nvcc if it has the flavour's major version, or else the reason why not."""
    home = os.environ.get("CUDA_HOME", "").strip() or os.environ.get("CUDA_PATH", "").strip()
    candidates: dict[str, tuple[Path, Path | None]] = {}
    if home:
        root = Path(os.path.expanduser(home)).absolute()
        candidates["CUDA_HOME"] = root / "bin/nvcc", root
    found = (shutil.which("nvcc", path=folder) for folder in os.get_exec_path())
    # ccache can pose as nvcc, and would then run where we cannot make it sound.
    if on_path := next(
        (each for each in found if each and not os.path.realpath(each).endswith("ccache")), None
    ):
        candidates["the PATH"] = Path(on_path), None
    reasons = []
    for place, (program, its_home) in candidates.items():
        try:
            nvcc = Nvcc.at(program, its_home)
        except ProvisionError:
            reasons.append(f"{place} has no nvcc that runs")
            continue
        if int(nvcc.release.split(".")[0]) == flavour.major:
            return nvcc, ""
        reasons.append(f"{place} has nvcc {nvcc.release}")
    return None, " and ".join(reasons) or "there is none in CUDA_HOME or on the PATH"


def check_host(nvcc: Nvcc, command: list[str], folder: Path) -> None:
    """Compile an empty file. nvcc's own headers know its limits better than a table would."""
    source, stamp = folder / "trial.cu", folder / "trial.passed"
    if stamp.exists() and stamp.read_text(encoding="utf-8") == ascii(command):
        return
    source.write_text("", encoding="utf-8")
    trial = [*command, "-c", str(source), "-o", str(source.with_suffix(".o"))]
    result = subprocess.run(
        trial, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if result.returncode == 0:
        stamp.write_text(ascii(command), encoding="utf-8")
        return
    subject = f"nvcc {nvcc.release}"
    if limit := re.search(r"gcc versions later than (\d+)", result.stdout):
        raise ProvisionError(
            f"{subject} works with gcc up to {limit[1]}, and the host compiler is newer.",
            f"Install g++-{limit[1]} or an older one and set CXX=g++-{limit[1]}, or take ours with PROVISION_GCC=1.",
        )
    if limit := re.search(r"unsupported clang version! (clang version must be [^.]*(\.\d)?)", result.stdout):
        raise ProvisionError(f"For {subject}, the {limit[1]}.", "Set CXX to such a compiler, or to g++.")
    if clash := re.search(r"\b(cospi|sinpi|rsqrt)f?\b", result.stdout):
        raise ProvisionError(
            f"The math headers of {subject} clash with this host's glibc, which declares {clash[1]} too.",
            "Take our gcc and its sysroot with PROVISION_GCC=1, or build on a system with glibc 2.40 or older.",
        )
    raise ProvisionError(
        f"{subject} cannot compile an empty file:\n{result.stdout.strip()[-2000:]}",
        "Check CXX and the nvcc arguments, or set CUDA_HOME to another toolkit.",
    )


def _output(*command: str | Path) -> str:
    try:
        return subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        ).stdout
    except OSError:
        return ""
