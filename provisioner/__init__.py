"""Get libtorch, its NVIDIA libraries and nvcc, and build against them.

Public are the names below, those of `provisioner.setuptools`, and the hooks of `provisioner.backend`.
Every other module is private.
"""

from provisioner.api import Prefix, provision
from provisioner.errors import ProvisionError
from provisioner.plan import Request

__all__ = ["Prefix", "ProvisionError", "Request", "provision"]
