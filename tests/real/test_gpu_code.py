"""The GPU code that the real nvcc leaves in a wheel, and compiler caches in front of it."""

import json
import os
import re
import shutil
import zipfile
from pathlib import Path

import pytest

from support.commands import needs, provision, run
from support.elves import write
from support.real import CUDA_BUILD, device_code, selecting, x86_only

pytestmark = pytest.mark.usefixtures("no_system_nvcc")
CUDA_13 = ("2.13.0", "cu130")
LTO = ["-gencode=arch=compute_80,code=lto_80"]
SOURCES = {
    "callee.cu": "__device__ int seven() { return 7; }\n",
    "caller.cu": "__device__ int seven();\n__global__ void store(int* value) { *value = seven(); }\n",
}


def project(extension, sources=SOURCES):
    setup = "from setuptools import setup\nfrom torch.utils.cpp_extension import *\n"
    setup += (
        f'setup(name="k", version="1", cmdclass={{"build_ext": BuildExtension}}, ext_modules=[{extension}])'
    )
    for name, text in {"setup.py": setup, **sources}.items():
        write(f"project/{name}", text.encode())


def build(*options, env=None, build=CUDA_BUILD):
    """The architectures that we report, and the wheel's library."""
    result = provision("wheel", "project", *selecting(build), "--json", *options, env=env)
    (built,) = json.loads(result.stdout)["wheels"]
    shutil.rmtree("site", ignore_errors=True)
    zipfile.ZipFile(built["path"]).extractall("site")
    return built["architectures"], next(Path("site").rglob("*.so"))


@pytest.mark.parametrize("arch", [("--arch", "8.6"), ()], ids=("arch", "own"))
@pytest.mark.parametrize(
    ("dlink", "args"),
    [
        (True, {"nvcc": ["-rdc", "true", "-arch", "sm_80"]}),
        (False, {"nvcc": ["--relocatable-device-code=true"]}),
        (True, {"nvcc": ["-rdc=true", "-dlto", "-arch=sm_80"]}),
        (True, {"nvcc": ["-rdc=true", "-dlto"]}),
        (True, {"nvcc": ["-rdc=true", *LTO], "nvcc_dlink": [LTO[0].replace("lto_", "sm_")]}),
    ],
)
def test_relocatable_code_is_linked_however_it_is_asked_for(dlink, args, arch):
    project(f'CUDAExtension("k", {list(SOURCES)}, dlink={dlink}, extra_compile_args={args})')
    reported, library = build(*arch, env={"TORCH_CUDA_ARCH_LIST": "8.0"})
    assert reported == sorted(device_code(library)) == ["sm_86" if arch else "sm_80"]
    assert "__cudaRegisterLinkedBinary" not in run("nm", "-D", "--undefined-only", library).stdout


@pytest.mark.parametrize(
    ("own", "arch", "expected"),
    [
        (("80", "90a"), "8.6,9.0+PTX", ["sm_86", "sm_90a", "compute_90"]),
        (("90a", "100f"), "9.0,10.3", ["sm_90a", "sm_100f"]),
    ],
)
def test_feature_architectures_serve_each_gpu(own, arch, expected):
    args = {"nvcc": [f"-gencode=arch=compute_{each},code=sm_{each}" for each in own]}
    project(f'CUDAExtension("k", ["k.cu"], extra_compile_args={args})', {"k.cu": "__global__ void k() {}\n"})
    assert build("--arch", arch, build=CUDA_13)[0] == expected
    refusal = provision("wheel", "project", *selecting(CUDA_13), "--arch", "7.5", status=int("80" not in own))
    assert ("none for 7.5" in refusal.stderr) == ("80" not in own)


KERNEL = """#include <word.h>
__global__ void k(int* out) { *out = 1; }
#ifndef __CUDA_ARCH__
#if __has_include(<only_probed.h>)
#define PROBED "probed"
#else
#define PROBED "plain"
#endif
const char* words = "<%s " WORD " " PROBED MORE ">";
#endif
"""
CMAKE = {
    "CMakeLists.txt": """cmake_minimum_required(VERSION 3.18)
project(k CXX)
find_package(Torch REQUIRED)
if(DEFINED ENV{OWN_LAUNCHER})
  set(CMAKE_CUDA_COMPILER_LAUNCHER $ENV{OWN_LAUNCHER})
endif()
add_library(k MODULE k.cu)
target_include_directories(k PRIVATE near far)
install(TARGETS k DESTINATION k)
""",
    "pyproject.toml": """[build-system]
requires = ["scikit-build-core"]
build-backend = "scikit_build_core.build"
[project]
name = "k"
version = "1"
""",
}


@needs("cmake")
@pytest.mark.parametrize("cache", [pytest.param(each, marks=needs(each)) for each in ("ccache", "sccache")])
@pytest.mark.parametrize(
    "builder", ["hook", "cmake", "cmake's own launcher", pytest.param("torch", marks=x86_only)]
)
def test_a_compiler_cache_never_gives_old_code(builder, cache, tmp_path, python_with):
    folders = [os.path.abspath(f"project/{name}") for name in ("near", "far")]
    project(f'CUDAExtension("k", ["k.cu"], include_dirs={folders})', {})
    for name, text in CMAKE.items() if "cmake" in builder else ():
        write(f"project/{name}", text.encode())
        Path("project/setup.py").unlink(missing_ok=True)
    env = {"CCACHE_DIR": tmp_path / "ccache", "SCCACHE_DIR": tmp_path / "sccache", "TMPDIR": tmp_path}
    env |= {"SCCACHE_SERVER_UDS": tmp_path / "socket"}
    env |= {"OWN_LAUNCHER" if "own" in builder else "CMAKE_CUDA_COMPILER_LAUNCHER": cache}
    options = ("--no-stand-in", "--python", python_with(CUDA_BUILD[0])) if builder == "torch" else ()

    def words():
        return re.search(rb"<(\w+ \w+ \w+)>", build("--arch", "8.6", *options, env=env)[1].read_bytes())[
            1
        ].decode()

    def hits():
        if cache == "ccache":
            stats = run(cache, "--print-stats", env=env).stdout
            return sum(map(int, re.findall(r"(?:direct|preprocessed)_cache_hit\t(\d+)", stats)))
        stats = json.loads(run(cache, "--show-stats", "--stats-format=json", env=env).stdout)["stats"]
        return stats["cache_hits"]["counts"].get("CUDA", 0)

    def save(name, text):
        os.utime(write(f"project/{name}", text.encode()), (10**9, 10**9))

    (
        save("far/word.h", '#define WORD "far"\n#ifndef MORE\n#define MORE ""\n#endif\n'),
        save("near/empty.h", ""),
    )
    save("k.cu", KERNEL % "one")
    try:
        assert words() == "one far plain"
        before = hits()
        assert words() == "one far plain" and (hits() > before or "own" in builder)
        save("k.cu", KERNEL % "two")
        assert words() == "two far plain"
        save(
            "near/word.h",
            '#define WORD "near"\n#ifdef ADD\n#define MORE "er"\n#else\n#define MORE ""\n#endif\n',
        )
        assert words() == "two near plain"
        env["NVCC_APPEND_FLAGS"] = "-DADD"
        assert words() == "two near plainer"
        save("near/only_probed.h", "")
        assert words() == "two near probeder"
    finally:
        if cache == "sccache":
            run(cache, "--stop-server", env=env, status=None)


@needs("ccache", "make")
def test_a_cache_loses_none_of_the_files_that_nvcc_writes(tmp_path):
    makefile = """all:
\tnvcc -Xcompiler -fPIC --keep --keep-dir k -c k.cu -o kept.o
\tmkdir -p out && nvcc -c k.cu -odir out && nvcc -c k.cu --output-file out/long.o && ls out/k.o out/long.o
\tnvcc -shared kept.o -o k/libk.so
"""
    setup = """import subprocess, sys, setuptools, torch
"bdist_wheel" in sys.argv and subprocess.check_call("make")
setuptools.setup(name="k", packages=["k"], package_data={"": ["*.ptx", "*.so"]})"""
    project(
        "", {"Makefile": makefile, "setup.py": setup, "k/__init__.py": "", "k.cu": "__global__ void k() {}"}
    )
    for _ in range(2):
        assert build("--arch", "8.6", env={"CCACHE_DIR": tmp_path / "ccache"})[0] == ["sm_86"]
        assert Path("site/k/k.ptx").exists()
