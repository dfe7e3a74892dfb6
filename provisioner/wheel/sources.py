"""What `provision wheel` is asked to build, from its arguments and from requirement files."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from provisioner.errors import UsageError
from provisioner.settings import values
from provisioner.settings.declared import Declared
from provisioner.settings.model import Layer, Settings, project_torch
from provisioner.settings.unpacked import torch_among
from provisioner.toolchain.interpreter import Interpreter
from provisioner.urls import shown
from provisioner.wheel.pips import Pip

WHAT_IT_TAKES = (
    "Give a project's folder, an sdist, name==version, or a URL such as git+https://HOST/PATH@REVISION."
)
_HAS_WHEEL = "it has a wheel for this Python, which is not judged here"
_URL = re.compile(r"([a-z][a-z\d+.-]*://|file:)", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """One project. With neither a URL nor a requirement, it is a path that does not exist."""

    label: str  # It holds no password.
    url: str | None = None
    requirement: Requirement | None = None
    # Why it is not built, if it is not.
    left_to_pip: str | None = None
    # The digests that its sdist may have, by algorithm.
    hashes: Mapping[str, Sequence[str]] = field(default_factory=dict, compare=False)
    config: Mapping[str, str | Sequence[str]] = field(default_factory=dict, compare=False)
    # Its requirement file allows no wheel of it.
    must_be_built: bool = field(default=False, compare=False)


def from_argument(text: str, interpreter: Interpreter) -> Source:
    if _URL.match(text):
        return Source(_label(text), text)
    # Extras change nothing in a wheel.
    for name in (text, re.sub(r"\[[\w, .-]*\]$", "", text)):
        if name and os.path.exists(path := os.path.expanduser(name)):
            return Source(text, Path(path).absolute().as_uri())
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        return Source(_label(text) if "://" in text else text)
    label = f"{requirement.name} @ {_label(requirement.url)}" if requirement.url else text
    if requirement.marker and not requirement.marker.evaluate(interpreter.markers):
        return Source(label, left_to_pip="its marker excludes this Python")
    if requirement.url:
        return Source(label, requirement.url if _URL.match(requirement.url) else None)
    return Source(text, requirement=None if text.endswith((".tar.gz", ".zip", ".whl")) else requirement)


def from_files(files: Sequence[str], interpreter: Interpreter, pip: Pip) -> list[Source]:
    lines, problem = pip.ask(interpreter.program, "requirements", *files) if files else ([], None)
    if problem:
        raise UsageError(f"pip cannot read the requirements: {problem}", "Correct the file.")
    sources = []
    for line in lines:
        name, url = line["name"], line["url"]
        requirement = None if line["is_direct"] else Requirement(name + line["specifier"])
        label = str(requirement) if requirement else f"{name} @ {_label(url)}" if name else _label(url)
        reason = _HAS_WHEEL if line["is_wheel"] else "it is torch" if name == "torch" else None
        sources.append(
            Source(label, url, requirement, reason, line["hashes"], line["config"], line["must_be_built"])
        )
    return sources


def pinned_torch(
    sources: Sequence[Source], interpreter: Interpreter, settings: Settings
) -> tuple[str, str] | None:
    """The version, and who pins it: a requirement file, or else the current project if no torch is installed."""
    installed = torch_among(interpreter.sites)
    for source in sources:
        if source.left_to_pip and source.requirement and source.requirement.name == "torch":
            allowed = source.requirement.specifier
            exact = [each.version.removesuffix(".*") for each in allowed if each.operator in ("==", "===")]
            if exact and not (installed and allowed.contains(str(installed.identity), prereleases=True)):
                return exact[0], "the requirements"
    declared, file = (Declared(), None) if installed else project_torch(settings)
    if version := values.exact_version(declared.specifier):
        flavour = declared.installs if declared.is_from_lock else declared.flavour
        return f"{version}+{flavour}" if flavour and settings.comes_from(
            "flavour", Layer.DEFAULT
        ) else version, str(file)
    return None


def _label(url: str) -> str:
    system, plus, address = url.partition("+") if re.match(r"\w+\+\w+:", url) else ("", "", url)
    return f"{system}{plus}{address.partition('#')[0] if plus and address.startswith('file:') else shown(address)}"
