"""Recognise a link stub of ours. This needs no dependency, so a build's own Python can do it."""

STUB_MARK = b"libtorch-provisioner link stub"


def is_stub(data: bytes) -> bool:
    """Whether a file's first bytes, or its dynamic strings, are those of a stub of ours."""
    return b"\0%s\0" % STUB_MARK in data[:1024]
