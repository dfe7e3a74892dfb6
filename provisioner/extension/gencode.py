"""Read and replace the architectures on an nvcc command line."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from provisioner.settings.architectures import Architecture

_OPTION = re.compile(r"--?(?:gencode|generate-code|arch|gpu-architecture|code|gpu-code)(=.*)?")
# The word after one of these is for another tool, which may have an -arch of its own.
_FORWARDS = re.compile(r"-X[a-z]+|--[a-z]+-options")
MANY = 3


class Split(NamedTuple):
    """Arguments, parted into those that choose architectures and the others."""

    choosing: list[str]
    others: list[str]

    @property
    def named(self) -> list[Architecture]:
        found = re.findall(r"\b(?:compute|sm|lto)_(\d+)([af]?)\b", " ".join(self.choosing))
        return sorted({Architecture(int(number), suffix) for number, suffix in found})

    @property
    def is_many(self) -> bool:
        is_all = any(re.search(r"(^|=)all(-major)?$", word) for word in self.choosing)
        return is_all or len({architecture.number for architecture in self.named}) >= MANY


def split(args: Iterable[str]) -> Split:
    parts, words = Split([], []), iter(args)
    for word in words:
        # Torch's helper without ninja lets a project write an option and its value as one word.
        option = _OPTION.fullmatch(re.sub(r"\s+", "=", word.strip(), count=1))
        has_value = bool(option and not option[1]) or bool(_FORWARDS.fullmatch(word))
        (parts.choosing if option else parts.others).extend([word, next(words, "")] if has_value else [word])
    return parts


def as_args(architectures: Iterable[Architecture], kind: str = "sm") -> list[str]:
    args = []
    for number, suffix, ptx in sorted(set(architectures)):
        name = f"{number}{suffix}"
        args += [f"-gencode=arch=compute_{name},code={code}_{name}" for code in (kind, "compute")[: 1 + ptx]]
    return list(dict.fromkeys(args))


def replace(args: Iterable[str], wanted: list[Architecture]) -> tuple[list[str], str]:
    """The arguments for `wanted`, and what the user should be told of the change, if anything."""
    parts = split(args)
    named = parts.named
    # Where the project asks for 9.0a, its code for 9.0 may need what only 9.0a has.
    features = {each.number: each for each in named if each.suffix}
    chosen = [each if each.suffix else features.get(each.number, each) for each in wanted]
    if named and all(each.suffix for each in named):
        chosen = [each for each in chosen if each.number in features]
        if not chosen:
            message = f"--arch leaves alone the sources that are only for {spelled(named)}"
            return [*parts.choosing, *parts.others], message
    is_lto = any("lto_" in word for word in parts.choosing)
    is_same = not parts.choosing or named == sorted({each._replace(ptx=False) for each in chosen})
    theirs = spelled(named) or " ".join(parts.choosing)
    message = (
        "" if is_same else f"--arch {spelled(chosen)} replaces the project's own architectures: {theirs}"
    )
    return [*as_args(chosen, "lto" if is_lto else "sm"), *parts.others], message


def advice(args: Iterable[str], gpu: str) -> str:
    """For a host whose GPUs all have the capability `gpu`."""
    parts = split(args)
    if not parts.is_many:
        return ""
    return (
        f"every kernel is about to be compiled for {spelled(parts.named) or 'all architectures'}. For this "
        f"host's GPU alone ({gpu}), --arch native or PROVISION_ARCH=native is several times faster."
    )


def spelled(architectures: Iterable[Architecture], separator: str = ", ") -> str:
    return separator.join(f"{n // 10}.{n % 10}{suffix}{'+PTX' * ptx}" for n, suffix, ptx in architectures)
