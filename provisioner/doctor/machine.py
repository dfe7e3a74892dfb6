"""This host, its settings, and the flavour that `auto` would take. It uses no network."""

from __future__ import annotations

import os
import shutil
import subprocess
from typing import Any

from provisioner.doctor.findings import Finding
from provisioner.plan import release_numbers
from provisioner.resolve import host, releases
from provisioner.resolve.host import Graphics
from provisioner.resolve.libc import dotted
from provisioner.resolve.lockfile import read_lock
from provisioner.resolve.want import Want
from provisioner.settings import values
from provisioner.settings.model import OPTIONS, Settings
from provisioner.urls import shown


def describe_host(graphics: Graphics) -> dict[str, Any]:
    glibc = host.host_glibc()
    home = os.environ.get("CUDA_HOME")
    programs = {"cc": os.environ.get("CC") or "cc", "c++": os.environ.get("CXX") or "c++"}
    programs["nvcc"] = f"{home}/bin/nvcc" if home else "nvcc"
    return {
        "platform": host.host_platform(),
        "glibc": dotted(glibc) if glibc else None,
        "driver": graphics.driver,
        "gpus": [{"name": gpu.name, "capability": dotted(gpu.capability)} for gpu in graphics.gpus],
        "compilers": {name: _version_of(program) for name, program in programs.items()},
    }


def describe_settings(settings: Settings) -> dict[str, dict[str, Any]]:
    described = {}
    for name, option in OPTIONS.items():
        value = getattr(settings, name)
        if value and option.parse in (values.location, values.locations):
            value = " ".join(map(shown, value if isinstance(value, tuple) else [value]))
        described[option.key] = {"value": None if value == "" else value, "origin": settings.origin(name)}
    return described


def describe_auto(settings: Settings, graphics: Graphics) -> dict[str, Any]:
    """By the lock, or else by the table of releases; `provision libtorch --dry-run` asks the sources."""
    platform = settings.platform or host.host_platform()
    lock = read_lock(settings.lock_path)
    plans = [plan for plan in lock.plans if plan.platform == platform] if lock else []
    builds = [(plan.version, plan.flavour) for plan in plans if values.allows(settings.torch, plan.version)]
    basis = [f"choosing among the builds of {settings.lock_path}"] if builds else []
    if not builds:
        builds = [
            (version, flavour)
            for version in _versions(settings)
            for flavour in releases.usual_flavours(version)
        ]
        builds += [(version, "cpu") for version in _versions(settings)]
    builds.sort(key=lambda build: (release_numbers(build[0]), build[1]), reverse=True)
    cuda = [build for build in builds if build[1] != "cpu"]
    if not graphics.gpus or not cuda:
        reasons = [*basis, graphics.trouble or "no NVIDIA GPU"] if not graphics.gpus else basis
        is_cuda = cuda and (len(cuda) == len(builds) or Want(settings).cuda_required)
        flavour = (cuda[0][1] if basis else releases.usual_index_flavour(cuda[0][0])) if is_cuda else "cpu"
        return {"flavour": flavour, "reasons": reasons}
    reasons = basis
    for version, flavour in cuda:
        reason = releases.why_unusable(version, flavour, platform, graphics)
        reasons.append(reason or f"{flavour} of torch {version} suits the driver and every GPU")
        if reason is None:
            return {"flavour": flavour, "reasons": list(dict.fromkeys(reasons))}
    return {"flavour": None, "reasons": list(dict.fromkeys(reasons))}


def host_findings(settings: Settings, graphics: Graphics, auto: dict[str, Any]) -> list[Finding]:
    findings, platform = [], host.host_platform()
    if not graphics.gpus:
        findings.append(
            Finding("no-gpu", f"{graphics.trouble or 'No NVIDIA GPU or driver'}: CUDA builds run on the CPU.")
        )
    elif settings.flavour.startswith("cu"):
        findings += gpu_findings(next(iter(_versions(settings)), "2"), settings.flavour, graphics)
    elif settings.flavour == "auto" and auto["flavour"] is None:
        findings.append(
            Finding("unsupported-gpu", "No CUDA flavour runs on this host's GPUs.", "Pass --flavour cpu.")
        )
    glibc = host.host_glibc()
    newest = release_numbers(next(iter(_versions(settings)), "2"))
    if platform.startswith("linux") and glibc is None:
        findings.append(
            Finding("old-glibc", "libtorch needs glibc, and this host has none.", "Use a system with glibc.")
        )
    elif glibc and glibc < (2, 28) and newest >= (2, 7):
        message = f"torch 2.7 and newer need glibc 2.28, and this host has {dotted(glibc)}."
        findings.append(Finding("old-glibc", message, "Use a newer system, or --torch '<2.6'."))
    return findings


def gpu_findings(version: str, flavour: str, graphics: Graphics) -> list[Finding]:
    platform = host.host_platform()
    reason = releases.why_unusable(version, flavour, platform, graphics)
    if reason is None:
        return []
    usable = [
        name for name in values.KNOWN_FLAVOURS if not releases.why_unusable(version, name, platform, graphics)
    ]
    other = f"--flavour {usable[-1] if usable else 'cpu'}"
    if "driver" in reason:
        return [Finding("unsupported-driver", f"{reason}.", f"Update the driver, or build with {other}.")]
    return [Finding("unsupported-gpu", f"{reason}.", f"Build with {other}.")]


def _versions(settings: Settings) -> list[str]:
    """The releases that the settings allow, newest first."""
    if exact := values.exact_version(settings.torch):
        return [exact]
    minors = sorted(releases.RELEASES, reverse=True)
    return [
        f"2.{minor}"
        for minor in minors
        if any(values.allows(settings.torch, f"2.{minor}.{patch}") for patch in (0, 1, 2))
    ]


def _version_of(program: str) -> str | None:
    command = [program] if shutil.which(program) else program.split()
    try:
        lines = subprocess.run(
            [*command, "--version"], capture_output=True, text=True, errors="replace", timeout=20
        ).stdout.splitlines()
    except (OSError, subprocess.TimeoutExpired):
        return None
    line = next((line for line in lines if "release" in line), lines[0] if lines else None)
    return line and f"{line} ({shutil.which(command[0])})"
