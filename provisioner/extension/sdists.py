"""From what `provision wheel` is given to a folder of sources."""

from __future__ import annotations

import os
import shutil
import tarfile
import zipfile
from contextlib import suppress
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidSdistFilename, canonicalize_name, parse_sdist_filename
from packaging.version import InvalidVersion, Version

from provisioner.errors import IntegrityError, Unavailable, UsageError
from provisioner.model.plan import PLAIN_NAME, Artifact
from provisioner.report import Reporter
from provisioner.settings.model import Settings
from provisioner.sources.connect import connect
from provisioner.sources.offers import Link

_WHAT_IT_TAKES = "Give a project's folder, an sdist, or name==version."


def source_folder(source: str, scratch: Path, settings: Settings, reporter: Reporter) -> Path:
    path = Path(os.path.expanduser(source)).absolute()
    if not path.is_dir():
        path = _unpack(path if path.is_file() else _download(source, scratch, settings, reporter), scratch)
    if not (path / "setup.py").is_file() and not (path / "pyproject.toml").is_file():
        raise UsageError(f"{source} has neither setup.py nor pyproject.toml.", _WHAT_IT_TAKES)
    return path


def _download(source: str, scratch: Path, settings: Settings, reporter: Reporter) -> Path:
    """Not through pip, which would run setup.py to read its metadata, and so need torch."""
    try:
        requirement = Requirement(source)
    except InvalidRequirement:
        requirement = None
    if requirement is None or requirement.url or source.endswith((".tar.gz", ".zip")):
        raise UsageError(f"{source} does not exist.", _WHAT_IT_TAKES)
    project = canonicalize_name(requirement.name)
    is_exact = any(specifier.operator == "==" for specifier in requirement.specifier)
    with connect(settings, reporter) as (catalog, archives):
        sdists: dict[Version, Link] = {}
        for link in catalog.all_links(project):
            try:
                name, version = parse_sdist_filename(link.filename)
            except (InvalidSdistFilename, InvalidVersion):
                continue
            if name == project and PLAIN_NAME.fullmatch(link.filename) and (is_exact or not link.yanked):
                sdists.setdefault(version, link)
        chosen = max(requirement.specifier.filter(sdists), default=None)
        if chosen is None:
            others = f" There is one for {', '.join(map(str, sorted(sdists)[-5:]))}." if sdists else ""
            raise Unavailable(f"No index has an sdist of {source}.{others}", _WHAT_IT_TAKES)
        link = sdists[chosen]
        artifact = Artifact(project, str(chosen), link.filename, size=link.size, sha256=link.sha256)
        file = archives.open_at(artifact, link.url)
        file.complete(link.sha256, lambda file: None)
        return Path(shutil.copyfile(file.path, scratch / link.filename))


def _unpack(sdist: Path, scratch: Path) -> Path:
    folder = scratch / "source"
    try:
        if sdist.suffix == ".zip":
            shutil.unpack_archive(sdist, folder)
        else:
            _unpack_tar(sdist, folder)
    except (tarfile.TarError, zipfile.BadZipFile, shutil.ReadError, EOFError) as error:
        reason = str(error).splitlines()[0]
        raise IntegrityError(f"{sdist.name} is not a sound sdist: {reason}", _WHAT_IT_TAKES) from None
    inside = list(folder.glob("*"))
    return inside[0] if len(inside) == 1 else folder


def _unpack_tar(sdist: Path, folder: Path) -> None:
    """Files only, with links as copies. tarfile's own safe filter is missing from Debian 12's Python."""
    with tarfile.open(sdist) as archive:
        for member in archive:
            if member.name.startswith("/") or ".." in member.name.split("/"):
                raise tarfile.TarError(f"the name {member.name!r} leads out of it")
            with suppress(KeyError):  # A link to a folder, or to nothing in the archive.
                if content := archive.extractfile(member):
                    file = folder / member.name
                    file.parent.mkdir(parents=True, exist_ok=True)
                    with open(file, "wb") as copy:
                        shutil.copyfileobj(content, copy)
                    file.chmod(0o755 if member.mode & 0o100 else 0o644)
