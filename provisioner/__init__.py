"""Get libtorch, its NVIDIA libraries and nvcc, and build against them.

Public are the names below, those of `provisioner.setuptools`, and the hooks of `provisioner.backend`.
Every other module is private.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from provisioner.api import Prefix, ProvisionError, Request, provision

__all__ = ["Prefix", "ProvisionError", "Request", "provision"]


def __getattr__(name: str) -> object:
    # Not before they are used: setuptools imports this package for every project that it builds.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from provisioner import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
