"""Take an archive's files from a tree that already has them."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from provisioner.assemble.unpack import make_folders
from provisioner.plan import Artifact
from provisioner.sources.memo import Memo
from provisioner.store.cache import TREE_NAME, entries
from provisioner.store.facts import read_facts
from provisioner.store.manifest import Contents, problem_with, read_manifest


class Donors:
    def __init__(self, folder: Path) -> None:
        self._manifest = Memo(read_manifest)
        self._trees = {
            tree: {used["filename"] for used in facts.artifacts} if (facts := read_facts(tree)) else None
            for tree in entries(folder, TREE_NAME)
            if os.access(tree, os.R_OK | os.X_OK)
        }

    def has(self, artifact: Artifact, wanted: Callable[[str], bool]) -> bool:
        return next(self._candidates(artifact, wanted), None) is not None

    def give(self, artifact: Artifact, wanted: Callable[[str], bool], folder: Path) -> Contents | None:
        for tree, theirs in self._candidates(artifact, wanted):
            ours = replace(
                theirs, files=dict(theirs.files), links=dict(theirs.links), skipped=list(theirs.skipped)
            )
            for path in theirs.paths:
                if not wanted(path):
                    ours.leave_out(path)
            if _link_checked(tree, ours, folder):
                return ours
            shutil.rmtree(folder)
            folder.mkdir()
        return None

    def _candidates(
        self, artifact: Artifact, wanted: Callable[[str], bool]
    ) -> Iterator[tuple[Path, Contents]]:
        for tree, filenames in self._trees.items():
            if filenames is not None and artifact.filename not in filenames:
                continue
            contents = (self._manifest(tree) or {}).get(artifact.filename)
            if (
                contents
                and artifact.sha256 in (None, contents.sha256)
                and artifact.record_sha256 in (None, contents.record_sha256)
                and not any(map(wanted, contents.skipped))
            ):
                yield tree, contents


def _link_checked(tree: Path, contents: Contents, folder: Path) -> bool:
    if any(path.startswith("/") or ".." in path.split("/") for path in contents.paths):
        return False
    make_folders(folder, contents.paths)
    for path in contents.files:
        try:
            try:
                os.link(f"{tree}/{path}", f"{folder}/{path}")
            except OSError:  # Another user's file, or a file system without hard links.
                shutil.copy(f"{tree}/{path}", f"{folder}/{path}")
        except (FileNotFoundError, PermissionError, IsADirectoryError):
            return False
        # strip and patchelf write through links, so a tree's file may no longer be upstream's.
        if problem_with(folder, contents, path):
            return False
    for path, text in contents.links.items():
        os.symlink(text, folder / path)
    return True
