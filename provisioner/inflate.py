"""The fastest inflate and CRC-32 that this platform has a wheel for."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zlib import crc32, decompressobj, error
else:
    try:
        from isal.isal_zlib import crc32, decompressobj, error
    except ImportError:
        from zlib import crc32, decompressobj, error

__all__ = ["crc32", "decompressobj", "error"]
