"""Write a shared library that has a SONAME and nothing else, with no compiler and for either processor."""

from __future__ import annotations

import struct

from provisioner.model.platform import Platform

_MARK = b"libtorch-provisioner link stub"
_HEADER, _SEGMENT, _SECTION, _SYMBOL, _TAG = 64, 56, 64, 24, 16


def stub_library(soname: str, platform: Platform) -> bytes:
    strings = b"\0%s\0%s\0.hash\0.dynsym\0.dynstr\0.dynamic\0.shstrtab\0" % (soname.encode(), _MARK)
    strings += bytes(-len(strings) % 8)
    empty_hash = struct.pack("<4I", 1, 1, 0, 0)

    hash_at = _HEADER + 3 * _SEGMENT
    symbols_at = hash_at + len(empty_hash)
    strings_at = symbols_at + _SYMBOL
    dynamic_at = strings_at + len(strings)
    # DT_SONAME, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT, DT_NULL
    tags = (14, 1), (4, hash_at), (5, strings_at), (6, symbols_at), (10, len(strings)), (11, _SYMBOL), (0, 0)
    dynamic = b"".join(struct.pack("<qQ", *tag) for tag in tags)
    sections_at = dynamic_at + len(dynamic)

    def segment(kind: int, at: int, size: int, align: int) -> bytes:
        return struct.pack("<2I6Q", kind, 6, at, at, at, size, size, align)

    def section(name: bytes, kind: int, flags: int, at: int, size: int, link: int, entry: int) -> bytes:
        first_global = 1 if name == b".dynsym" else 0
        name_at, address = strings.rindex(name + b"\0"), at if flags else 0
        return struct.pack("<2I4Q2I2Q", name_at, kind, flags, address, at, size, link, first_global, 8, entry)

    return b"".join(
        (
            struct.pack("<16s2HI", b"\x7fELF\2\1\1", 3, platform.processor.elf_number, 1),
            struct.pack("<3QI6H", 0, _HEADER, sections_at, 0, _HEADER, _SEGMENT, 3, _SECTION, 6, 5),
            segment(1, 0, sections_at, 0x10000),  # PT_LOAD
            segment(2, dynamic_at, len(dynamic), 8),  # PT_DYNAMIC
            segment(0x6474E551, 0, 0, 16),  # PT_GNU_STACK: without it, linkers ask for an executable stack
            empty_hash,
            bytes(_SYMBOL),
            strings,
            dynamic,
            bytes(_SECTION),
            section(b".hash", 5, 2, hash_at, len(empty_hash), 2, 4),
            section(b".dynsym", 11, 2, symbols_at, _SYMBOL, 3, _SYMBOL),
            section(b".dynstr", 3, 2, strings_at, len(strings), 0, 0),
            section(b".dynamic", 6, 3, dynamic_at, len(dynamic), 3, _TAG),
            section(b".shstrtab", 3, 0, strings_at, len(strings), 0, 0),
        )
    )


def is_stub(data: bytes) -> bool:
    """Whether a file's first bytes, or its dynamic strings, are those of a stub of ours."""
    return b"\0%s\0" % _MARK in data[:1024]
