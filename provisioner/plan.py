"""The values that flow through the program: what is asked, and the exact files that answer it."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import asdict, dataclass, replace
from typing import Any

PLATFORMS = ("linux-x86_64", "linux-aarch64", "macos-arm64", "macos-x86_64")
PROFILES = ("full", "build")
ORIGINS = ("index", "pytorch", "zip", "archive", "conda")
# These names become paths, and they come from servers and lock files.
PLAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+!-]{0,200}")


@dataclass(frozen=True)
class Request:
    """What is asked for. A field left at None comes from the settings, or has its default."""

    version: str | None = None
    flavour: str | None = None
    platform: str | None = None
    profile: str | None = None
    nvcc: bool | None = None


@dataclass(frozen=True)
class Artifact:
    """One archive. It has no address, so a Plan holds no secret and works through any mirror."""

    name: str
    version: str
    filename: str
    origin: str = "index"
    size: int | None = None
    sha256: str | None = None
    record_sha256: str | None = None

    def __post_init__(self) -> None:
        for text in (self.name, self.version, self.filename):
            _require(PLAIN_NAME.fullmatch(text), f"{text!r} is not a plain name")
        for digest in (self.sha256, self.record_sha256):
            _require(digest is None or re.fullmatch(r"[0-9a-f]{64}", digest), f"{digest!r} is not a sha256")
        _require(self.size is None or (isinstance(self.size, int) and self.size >= 0), "a size is a number")
        _require(self.origin in ORIGINS, f"{self.origin!r} is not an origin")

    @property
    def is_wheel(self) -> bool:
        return self.filename.endswith(".whl")


@dataclass(frozen=True)
class Plan:
    """One build: its libtorch archive, every NVIDIA wheel that may go with it, and its compiler."""

    version: str
    flavour: str
    platform: str
    torch: Artifact
    wheels: tuple[Artifact, ...] = ()
    compiler: tuple[Artifact, ...] = ()
    cut_from: str | None = None
    # Pins that no source had. They matter only if the walk asks for one.
    unavailable: tuple[str, ...] = ()
    # Names of the wheels that torch does not ask for. They are planned for their headers.
    unpinned: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _require(
            re.fullmatch(r"\d+(\.\d+)+((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?", self.version), "bad version"
        )
        _require(re.fullmatch(r"cpu|cu\d{3}", self.flavour), f"{self.flavour!r} is not a flavour")
        _require(self.platform in PLATFORMS, f"{self.platform!r} is not a platform")

    def __str__(self) -> str:
        return f"{self.version} {self.flavour} for {self.platform}"

    @property
    def is_cuda(self) -> bool:
        return self.flavour != "cpu"

    @property
    def artifacts(self) -> tuple[Artifact, ...]:
        return tuple(dict.fromkeys((self.torch, *self.wheels, *self.compiler)))

    def prefix_name(self, profile: str) -> str:
        """Users' binaries carry this name in their rpath: what goes into it can never change."""
        content = _fingerprint((self.torch, *self.wheels))
        return f"{self.version}-{self.flavour}-{self.platform}-{profile}-{content}"

    @property
    def toolkit_name(self) -> str:
        return f"nvcc-{self.flavour}-{self.platform}-{_fingerprint(self.compiler)}"

    def with_artifacts(self, new: dict[Artifact, Artifact]) -> Plan:
        return replace(
            self,
            torch=new[self.torch],
            wheels=tuple(new[wheel] for wheel in self.wheels),
            compiler=tuple(new[part] for part in self.compiler),
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Plan:
        return cls(
            data["version"],
            data["flavour"],
            data["platform"],
            Artifact(**data["torch"]),
            tuple(Artifact(**wheel) for wheel in data["wheels"]),
            tuple(Artifact(**part) for part in data["compiler"]),
            data["cut_from"],
            tuple(data["unavailable"]),
            tuple(data["unpinned"]),
        )


def short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def cuda_version(flavour: str) -> tuple[int, int]:
    return int(flavour[2:-1]), int(flavour[-1])


def release_numbers(version: str) -> tuple[int, ...]:
    """(2, 9, 1) for "2.9.1rc2"; () for text that does not start with a number."""
    found = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, found[0].split("."))) if found else ()


def _fingerprint(artifacts: tuple[Artifact, ...]) -> str:
    return short_hash(sorted(artifact.sha256 or artifact.filename for artifact in artifacts))


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
