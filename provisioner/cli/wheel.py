"""`provision wheel`."""

from __future__ import annotations

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from provisioner.cli.options import SOURCES, settings_options
from provisioner.cli.terminal import output, terminal
from provisioner.settings import values
from provisioner.settings.model import load_settings


@click.command("wheel")
@click.argument("project", metavar="SOURCE")
@click.option("-o", "--output", "folder", metavar="DIR", type=click.Path(), default="dist",
              help="Where the wheel goes. Default: dist.")  # fmt: skip
@click.option("--python", metavar="PYTHON", default=sys.executable,
              help="The interpreter or environment to build for, and so its torch. Default: ours.")  # fmt: skip
@settings_options(("torch", "flavour", "nvcc", "archive", *SOURCES, "locked", "runtime", "local_label"))
def wheel_command(project: str, folder: str, python: str, **given: Any) -> None:
    """Build an unmodified torch extension project, without torch.

    SOURCE is a folder, an sdist, or name==version. The wheel's path is printed.

    \b
    Examples:
      provision wheel torchsort==0.1.10 --torch 2.9.1 --flavour cu128 -o dist
      provision wheel . --python ~/venvs/train
    """
    from provisioner.emit.environment import as_variables
    from provisioner.extension.isolated import BuildEnvironment, pip_settings
    from provisioner.extension.sdists import source_folder

    settings = load_settings(given)
    destination = values.path(folder, Path.cwd())
    destination.mkdir(parents=True, exist_ok=True)
    verbose = click.get_current_context().meta["verbose"]
    with terminal() as reporter, tempfile.TemporaryDirectory(prefix="provision-") as name:
        scratch = Path(name)
        source = source_folder(project, scratch, settings, reporter)
        reporter.close()
        # A folder has its own settings. An sdist is unpacked elsewhere, and is given ours.
        is_unpacked = source.is_relative_to(scratch)
        if is_unpacked and settings.lock_path.exists():
            shutil.copyfile(settings.lock_path, source / settings.lock_path.name)
        variables = as_variables(settings, from_file=is_unpacked)
        environment = BuildEnvironment(python, scratch, variables, pip_settings(settings, verbose=verbose))
        built = environment.build_wheel(source, scratch / "wheel", reporter)
        output(shutil.move(built, destination / built.name))
