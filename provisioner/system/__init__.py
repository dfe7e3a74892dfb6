"""What differs between the operating systems that we run on. `posix` and `windows` have the same names."""

import sys

if sys.platform == "win32":
    from provisioner.system import windows as host
else:
    from provisioner.system import posix as host

__all__ = ["host"]
