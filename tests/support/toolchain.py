"""Tiny stand-ins for what a whole CUDA_HOME and the host compiler are made of."""

import io
import shutil
import tarfile

import pytest

from support.archives import File, nvidia_wheel, wheel
from support.commands import MACHINE, run
from support.elves import library
from support.extensions import FAKE_NVCC

TRIPLET = f"{MACHINE}-conda-linux-gnu"


def publish_cuda_13(upstream):
    """torch 2.13.0 cu130, with a compiler, a cuBLAS that has a function, and the toolkit's NPP and NVML."""
    torch = upstream.publish_build("2.13.0", "cu130")
    cublas = {
        "include/cublas.h": "/* cublasGone() */ int cublasAnswer(void);",
        "lib/libcublas.so.13": library("libcublas.so.13", source="int cublasAnswer(void) { return 7; }"),
    }
    members = {
        "npp": {
            "include/nppcore.h": "int nppGetLibVersion(void);",
            "lib/libnppc.so.13": library("libnppc.so.13"),
        },
        "nvml-dev": {"include/nvml.h": "int nvmlInit_v2(void);"},
    }
    extras = ["nvidia-npp==13.0.5.*; extra == 'npp'", "nvidia-nvml-dev==13.0.5.*; extra == 'nvml'"]
    upstream.publish(
        nvidia_wheel("nvvm", "cu130"),
        nvidia_wheel("cuda-nvcc", "cu130", extra={"bin/nvcc": FAKE_NVCC}),
        nvidia_wheel("cublas", "cu130", extra=cublas),
        nvidia_wheel("cuda-runtime", "cu130", extra={"include/cuda.h": "int cuInit(int);"}),
        *(nvidia_wheel(name, "cu130", extra=extra) for name, extra in members.items()),
        wheel("cuda-toolkit", "13.0.2", {}, requires=extras, tag="py3-none-any"),
    )
    return torch


def gcc_package():
    """A conda package whose compilers say that they ran, and hand over to the host's."""
    files = {
        f"bin/{TRIPLET}-{name}": f'#!/bin/sh\necho "our {name}" >&2; exec {shutil.which(name)} "$@"\n'
        for name in ("gcc", "g++")
    }
    files[f"lib/gcc/{TRIPLET}/12/specs"] = "*link_command:\n%{!static:-rpath /placeholder/lib}\n"
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:bz2") as archive:
        for name, text in files.items():
            info = tarfile.TarInfo(name)
            info.size, info.mode = len(text), 0o755
            archive.addfile(info, io.BytesIO(text.encode()))
        for name, target in ((f"bin/{TRIPLET}-c++", f"{TRIPLET}-g++"), ("bin/escape", "../../outside")):
            info = tarfile.TarInfo(name)
            info.type, info.linkname = tarfile.SYMTYPE, target
            archive.addfile(info)
    return File("gxx_impl-12.4.0-0.tar.bz2", buffer.getvalue())


CLANG, CLANGD = "clang++-19", "clangd-19"


def needs_header(*headers, compiler=("c++",)):
    source = "".join(f"#if !__has_include(<{header}>)\n#error\n#endif\n" for header in headers)
    lacks = (
        not shutil.which(compiler[0])
        or run(*compiler, "-E", "-xc++", "-", input=source, status=None).returncode
    )
    return pytest.mark.skipif(bool(lacks), reason=f"{' or '.join(headers)} is not installed")
