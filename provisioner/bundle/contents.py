"""What goes into a bundle, by the loader's rules and what is known of dlopen."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from provisioner import libraries
from provisioner.elf.linkage import follow_dlopen, is_optional
from provisioner.elf.loader import Node, Process, Rule
from provisioner.elf.reader import dynamic_strings, glibc_needed
from provisioner.elf.stub import is_stub
from provisioner.errors import ProvisionError, UsageError
from provisioner.store.facts import read_facts

_SYSTEM_RULES = (Rule.CACHE, Rule.DEFAULT, Rule.INTERPRETER)


@dataclass
class BundleContents:
    prefix: Path
    # By their paths in the bundle. The user's own files get a new rpath; vendors' stay as they are.
    own: dict[str, Path] = field(default_factory=dict)
    vendor: dict[str, Path] = field(default_factory=dict)
    # Names that the target machine must have.
    system: set[str] = field(default_factory=set)
    driver: set[str] = field(default_factory=set)
    excluded: dict[str, str] = field(default_factory=dict)  # and what may stop working

    @property
    def glibc(self) -> tuple[int, ...]:
        return max(
            glibc_needed(dynamic_strings(path)) for path in (*self.own.values(), *self.vendor.values())
        )


def gather(binaries: list[Path], patterns: list[str]) -> BundleContents:
    # With no LD_LIBRARY_PATH: a bundle must not depend on the shell that made it.
    processes = {binary: Process(binary) for binary in binaries}
    prefix = _prefix_of(list(processes.values()))
    contents, matched = BundleContents(prefix), set()
    for binary, process in processes.items():
        linked = set(process.nodes)
        follow_dlopen(process)
        dropped = {
            node for node in process.nodes[1:] if any(_matches(node.name, pattern) for pattern in patterns)
        }
        matched |= {pattern for pattern in patterns for node in dropped if _matches(node.name, pattern)}
        if needed := sorted(node.name for node in dropped & linked):
            raise UsageError(
                f"{binary.name} cannot start without {', '.join(needed)}.",
                "Only what is opened with dlopen can be excluded. For a small bundle, build with --flavour cpu.",
            )
        kept = _reachable(process, dropped)
        for node in process.nodes:
            if node in kept:
                _place(node, prefix, contents)
            elif node.path and node.path.resolve().parent == prefix / "lib":
                contents.excluded[node.name] = _purpose(node)
    if unmatched := sorted(set(patterns) - matched):
        raise UsageError(
            f"--exclude {unmatched[0]} names no library of this bundle.", "See them with --dry-run."
        )
    return contents


def _matches(name: str, pattern: str) -> bool:
    stem = libraries.stem(name)
    return any(fnmatchcase(spelling, pattern) for spelling in (name, stem, f"lib{stem}", f"lib{stem}.so"))


def _reachable(process: Process, dropped: set[Node]) -> list[Node]:
    """Without the dropped libraries, those that cannot load without them, and what only those need."""
    by_name = {node.name: node for node in process.nodes}
    needs = {
        node: [by_name[name] for name in node.elf.needed if name in by_name] if node.elf else []
        for node in process.nodes
    }
    unusable = set(dropped)
    while more := {node for node in process.nodes if not unusable.isdisjoint(needs[node])} - unusable:
        unusable |= more
    kept = [process.root]
    for node in kept:  # The list grows as it is walked.
        opened = [by_name[name] for name in libraries.opened_by(node.name, list(by_name))]
        kept += [
            each
            for each in dict.fromkeys((*needs[node], *opened))
            if each not in kept and each not in unusable
        ]
    return kept


def _purpose(node: Node) -> str:
    for each in node.ancestry:
        if each.opened and each.parent:
            return libraries.opened_by(each.parent.name, [each.name]).get(each.name, each.parent.name)
    return "what opens it"


def _prefix_of(processes: list[Process]) -> Path:
    name, nodes = (
        shlex.quote(str(processes[0].root.path)),
        [node for process in processes for node in process.nodes],
    )
    folders = {node.path.resolve().parent for node in nodes if node.path and libraries.is_torch(node.name)}
    if len(folders) > 1:
        raise ProvisionError(
            f"A bundle holds one libtorch, and these files load several: {', '.join(sorted(map(str, folders)))}.",
            "Build them all against one prefix, or make a bundle for each.",
        )
    facts = read_facts(next(iter(folders)).parent) if folders else None
    if facts is None or facts.profile != "full":
        raise ProvisionError(
            f"{name} does not load libtorch from a full prefix.",
            f"See `provision doctor {name}`, and link it with `provision emit ldflags` or under `provision exec`.",
        )
    return folders.pop().parent


def _place(node: Node, prefix: Path, contents: BundleContents) -> None:
    if libraries.is_driver(node.name):
        contents.driver.add(node.name)
    elif node.path and node.parent and libraries.is_glibc(node.name):
        contents.system.add(node.name)  # Whichever rule found it: it must match the target's loader.
    elif node.path is None or (node.parent and node.route.rule in _SYSTEM_RULES):
        is_vendors = libraries.component_of_library(node.name) or libraries.is_torch(node.name)
        if not is_optional(node) and (node.path is None or is_vendors):
            raise _not_from_prefix(node)
        if not is_optional(node):
            contents.system.add(node.name)
    elif node.path.resolve().parent == prefix / "lib":
        contents.vendor[f"lib/{node.name}"] = node.path.resolve()
    elif node.parent and (libraries.component_of_library(node.name) or is_stub(dynamic_strings(node.path))):
        raise _not_from_prefix(node)
    else:
        assert node.elf
        is_program = node.parent is None and (node.elf.interpreter or not libraries.is_shared(node.name))
        place = f"{'bin' if is_program else 'lib'}/{Path(node.name).name}"
        if "/" in node.name:
            raise ProvisionError(
                f"{node.name} is linked by its path, which a bundle cannot keep.", "Give it a SONAME."
            )
        if not contents.own.setdefault(place, node.path).samefile(node.path):
            raise UsageError(
                f"{contents.own[place]} and {node.path} would both be {place}.", "Rename one of them."
            )


def _not_from_prefix(node: Node) -> ProvisionError:
    assert node.parent
    where = f"comes from {node.path.parent}, outside the prefix" if node.path else "is not found"
    return ProvisionError(
        f"{node.name}, which {node.parent.name} needs, {where}.", "See `provision doctor` for the fix."
    )
