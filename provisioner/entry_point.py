"""setuptools calls this for every project in the environment, and one that does not use us must not notice."""

import os
import sys

from provisioner.about import CONTEXT_VARIABLE


def attach(distribution: object) -> None:
    if "provisioner.extension.classes" in sys.modules or CONTEXT_VARIABLE in os.environ:
        from provisioner.extension.metadata import wrap_commands

        wrap_commands(distribution)
