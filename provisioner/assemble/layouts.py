"""Where each kind of archive's members go in a tree. A member with no place is never unpacked."""

from __future__ import annotations

import re
from collections.abc import Callable

from provisioner import libraries
from provisioner.archive.zip import Archive, Member
from provisioner.sources.builds import is_torch_wheel, zip_top

Layout = Callable[[Archive, str], dict[str, Member]]

_LICENCE = re.compile(r"(?i)(licen[cs]e|notice|copying|eula)[^/]*")
# The first two belong to one Python; the others are leftovers of upstream's tests.
_UNWANTED = re.compile(r"torch_python|nnapi_backend|\w+_test|backend_with_compiler|aoti_custom_ops")


def libtorch_layout(archive: Archive, name: str) -> dict[str, Member]:
    top = "torch/" if is_torch_wheel(archive) else zip_top(archive)
    if top is None:
        raise archive.damaged("it holds no libtorch")

    def place(member: str) -> str | None:
        if member.startswith(("torch.libs/", "torch/.dylibs/")):
            return _library(member.rpartition("/")[2])
        if not member.startswith(top):
            return None
        inner = member.removeprefix(top)
        if inner.startswith(("include/", "share/cmake/")) or inner in ("build-hash", "build-version"):
            return inner
        if inner.startswith("lib/") and not _UNWANTED.fullmatch(libraries.stem(inner[4:])):
            return _library(inner[4:])
        return f"share/licenses/{name}/{inner}" if _LICENCE.fullmatch(inner) else None

    return _places(archive, name, place)


def nvidia_layout(archive: Archive, name: str) -> dict[str, Member]:
    def place(member: str) -> str | None:
        found = re.fullmatch(r"(?:nvidia/)?[^/]+/(lib|include)/(.+)", member)
        if not found or member.endswith(".py"):
            return None
        return _library(found[2]) if found[1] == "lib" else f"include/{found[2]}"

    return _places(archive, name, place)


def toolkit_layout(archive: Archive, name: str) -> dict[str, Member]:
    def place(member: str) -> str | None:
        found = re.fullmatch(r"nvidia/[^/]+/((?:bin|include|lib|nvvm)/.+)", member)
        return found[1] if found and not member.endswith(".py") else None

    return _places(archive, name, place)


def _library(filename: str) -> str | None:
    return f"lib/{filename}" if libraries.is_shared(filename) else None


def _places(archive: Archive, name: str, place: Callable[[str], str | None]) -> dict[str, Member]:
    places: dict[str, Member] = {}
    for member in archive.members.values():
        folder, _, inner = member.name.partition("/")
        if folder.endswith(".dist-info"):
            is_licence = inner.startswith("licenses/") or _LICENCE.fullmatch(inner)
            path = f"share/licenses/{name}/{inner.removeprefix('licenses/')}" if is_licence else None
        else:
            path = place(member.name)
            if path is None and folder == "cusparselt" and _LICENCE.fullmatch(inner):
                path = f"share/licenses/{name}/{inner}"
        if path:
            places.setdefault(path, member)
    return places
