"""Libraries that a program opens with dlopen. They find what they need among what it has loaded, or by its rpath."""

from __future__ import annotations

import re
from pathlib import Path

from provisioner import libraries
from provisioner.elf.loader import Node, Process
from provisioner.elf.reader import read_elf
from provisioner.elf.symbols import Symbols
from provisioner.errors import UsageError

_TORCHS = re.compile(r"(aoti_)?torch_|Sleef_|_Z(T[A-Z]|GV|Z)?NK?(3c10|2at|5torch|6caffe2)")


def is_plugin(path: Path) -> bool:
    elf = read_elf(path)
    return not elf.interpreter and bool(elf.needed or libraries.is_shared(path.name))


def open_plugin(process: Process, path: Path, name: str | None = None) -> Node:
    """`name` is what messages call it."""
    known = len(process.nodes)
    node = process.dlopen(process.root, str(path.absolute()))
    if node.path is None:
        raise UsageError(
            f"{name or path} is for another processor than {process.root.name}.",
            "Build both for the machine that will run them.",
        )
    if len(process.nodes) > known:
        node.name = name or path.name
    return node


def needs_of(process: Process, nodes: list[Node]) -> list[Node]:
    """These, and all that must load for them to."""
    found = list(dict.fromkeys(nodes))
    for node in found:  # The list grows as it is walked.
        for name in node.elf.needed if node.elf else ():
            if (need := process.loaded_as(name)) and need not in found:
                found.append(need)
    return found


def lacking_symbols(process: Process, plugin: Node) -> list[str]:
    """Those of torch's that nothing in the process defines. With a library missing, there is no telling."""
    assert plugin.path
    if not all(need.path for need in needs_of(process, [plugin])):
        return []
    wanted = {symbol.name for symbol in Symbols(plugin.path).imports if _TORCHS.match(symbol.name)}
    return sorted(process.undefined(wanted))
