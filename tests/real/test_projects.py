"""Projects that were written for torch's own tools, built unmodified by `provision wheel`."""

import json
import re
import shlex
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from support.commands import REPOSITORY, dynamic_section, needs, provision, run
from support.elves import write
from support.real import device_code, x86_only

pytestmark = [x86_only, pytest.mark.usefixtures("no_system_nvcc")]
TORCH = "2.9.1"
# What must hold beside real torch, for the rows that were compiled.
CHECKS = {
    "causal-conv1d": """import causal_conv1d, causal_conv1d_cuda
assert causal_conv1d_cuda.causal_conv1d_fwd""",
    "torch-scatter": """import torch_scatter
assert torch.ops.torch_scatter.cuda_version() == 12080
values, places = torch_scatter.scatter_max(torch.tensor([1.0, 5.0, 2.0]), torch.tensor([0, 0, 1]))
assert (values.tolist(), places.tolist()) == ([5, 2], [1, 2])""",
    "gsplat": """from gsplat import csrc
assert csrc.rasterize_forward""",
}


def rows(result):
    """Those of the table in the docs that have an sdist on the index."""
    table = re.findall(
        r"(?m)^\| ([\w-]+) \| ([\d.]+(?:post\d)?) \| index \| ([^|]*)\| (\w+)",
        (REPOSITORY / "docs/wheels.md").read_text(),
    )
    return [
        pytest.param(name, version, dict(re.findall(r"(\w+)=([\w.]+)", variables)), id=name)
        for name, version, variables, its_result in table
        if its_result == result and (result != "Compiled" or name in CHECKS)
    ]


def launcher(name="preprocess", compiler=""):
    command = shlex.join([sys.executable, "-I", str(REPOSITORY / "tests/support/preprocess.py")])
    return write(name, f'#!/bin/sh\nexec {command} {compiler} "$@"\n'.encode())


def build(source, python, *options, env=None):
    """The wheel's files."""
    result = provision("wheel", source, "--python", python, "--json", *options, env=env, timeout=7200)
    (built,) = json.loads(result.stdout)["wheels"]
    shutil.rmtree("site", ignore_errors=True)
    with zipfile.ZipFile(built["path"]) as archive:
        archive.extractall("site")
    assert "Requires-Dist: torch==2.9.*\n" in next(Path("site").glob("*.dist-info/METADATA")).read_text()
    libraries = list(Path("site").absolute().rglob("*.so"))
    assert libraries and not any("provision" in dynamic_section(library) for library in libraries)
    return built["path"], libraries


@pytest.mark.parametrize(("name", "version", "variables"), rows("Preprocessed"))
def test_preprocessed(name, version, variables, python_with):
    launchers = {f"CMAKE_{language}_COMPILER_LAUNCHER": launcher() for language in ("CXX", "CUDA")}
    build(f"{name}=={version}", python_with(TORCH), "--arch", "8.6", env=variables | launchers)


@pytest.mark.parametrize(("name", "version", "variables"), rows("Compiled"))
def test_compiled(name, version, variables, python_with):
    python = python_with(TORCH)
    _, libraries = build(f"{name}=={version}", python, "--arch", "8.6", env=variables)
    assert set().union(*map(device_code, libraries)) == {"sm_86"}
    metadata = next(Path("site").glob("*.dist-info/METADATA")).read_text()
    if others := re.findall(r"(?m)^Requires-Dist: (?!torch\b|numpy)([^;\n]+)$", metadata):
        run(python, "-m", "pip", "install", "--target", "others", *others)
    run(python, "-c", f"import torch\n{CHECKS[name]}", env={"PYTHONPATH": "site:others"})


@needs("cmake", "ccache")
def test_scikit_build_core_gets_nvcc_the_arch_and_ccache(python_with, tmp_path):
    project = shutil.copytree(REPOSITORY / "tests/real/projects/cmake_cuda", tmp_path / "project")
    sdist = shutil.make_archive("project", "gztar", base_dir="project")
    python, env = python_with(TORCH), {"CCACHE_DIR": tmp_path / "ccache"}
    _, (library,) = build(sdist, python, "--arch", "8.6", env=env)
    assert device_code(library) == {"sm_86"}
    code = f"import ctypes, torch; print(ctypes.CDLL('{library}').device_index(b'cuda:3'))"
    assert run(python, "-c", code).stdout == "3\n"

    def hits(arch):
        log = tmp_path / f"statistics-{arch}"
        _, (library,) = build(sdist, python, "--arch", arch, env=env | {"CCACHE_STATSLOG": log})
        assert device_code(library) == {f"sm_{arch.replace('.', '')}"}
        return set(re.findall(r"(ops.cpp|kernel.cu)\n[^#]*_cache_hit", log.read_text()))

    assert (hits("8.6"), hits("8.9")) == ({"ops.cpp", "kernel.cu"}, {"ops.cpp"})
    refusal = provision(
        "wheel", project, "--python", python, "-C", "cmake.define.WITH_KERNEL=OFF", env=env, status=1
    )
    assert "The wheel has no CUDA code" in refusal.stderr


@needs("sccache")
def test_sccache_hits_for_nvcc_from_another_folder_and_another_cache(tmp_path):
    env = {
        "SCCACHE_DIR": tmp_path / "storage",
        "SCCACHE_SERVER_UDS": tmp_path / "socket",
        "CXX": "sccache g++",
    }
    env |= {"LIBTORCH_VERSION": f"{TORCH}+cu128", "PROVISION_ARCH": "8.6"}

    def misses(name, **more):
        project = shutil.copytree(REPOSITORY / "tests/real/projects/cmake_cuda", tmp_path / name)
        (project / "pyproject.toml").unlink()
        (project / "setup.py").write_text(
            "from setuptools import setup\nfrom provisioner.setuptools import *\n"
            'setup(name="ops", ext_modules=[CUDAExtension("ops", ["ops.cpp", "kernel.cu"])])'
        )
        run("sccache", "--zero-stats", env=env)
        run(sys.executable, "setup.py", "build_ext", cwd=project, env=env | more)
        stats = json.loads(run("sccache", "--show-stats", "--stats-format=json", env=env).stdout)["stats"]
        assert stats["requests_executed"] >= 2
        return stats["cache_misses"]["counts"]

    run("sccache", "--start-server", env=env)
    try:
        assert {"C/C++", "CUDA"} <= set(misses("first"))
        assert misses("second") == {}
        assert device_code(next(tmp_path.glob("second/build/lib*/ops*.so"))) == {"sm_86"}
        assert misses("colleague", LIBTORCH_HOME=tmp_path / "cache") == {}
        assert "CUDA" in misses("other", PROVISION_ARCH="8.9")
    finally:
        run("sccache", "--stop-server", env=env)


SETUP = """from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension
setup(name="both", version="1", cmdclass={"build_ext": BuildExtension}, ext_modules=[
    CppExtension("plain", ["a.cpp"], extra_compile_args=["-DLISTED"], define_macros=[("M", "1")], undef_macros=["U"]),
    CppExtension("limited", ["b.cpp"], py_limited_api=True, extra_compile_args={"cxx": ["-std=c++20"]}),
    CUDAExtension("package.kernels", ["c.cpp", "d.cu", "e.cuh"], include_dirs=["/usr/share"], libraries=["cublas"],
                  extra_compile_args={"cxx": ["-DHOST"], "nvcc": ["--use_fast_math"]}, extra_link_args=["-s"]),
    CUDAExtension("own", ["f.cu"], extra_compile_args={"nvcc": ["-gencode", "arch=compute_80,code=sm_80"]}),
    CUDAExtension("linked", ["g.cu"], dlink=True, extra_compile_args={"nvcc": ["-rdc=true"]}),
])
"""
# The intended differences.
ONLY_OURS = (
    r"-D_GLIBCXX_USE_CXX11_ABI=\d",  # Torch's helper stopped saying it when it became the default.
    r"-DPROVISION_WITH_CUDA",
    r"-O3|-fwrapv|-DNDEBUG",  # In place of the flags that this Python was built with, and for nvcc too.
    r"-MD",  # For rebuilds, which track system headers too.
    r"-x|cu",  # Without it nvcc refuses a .cuh file.
    r"-Wl,.*(rpath|as-needed|new-dtags|-state).*",
)
ONLY_TORCHS = (
    r"-Wl,.*rpath.*",
    r"-dlto",  # Where the toolkit has no libnvvm, and the objects have nothing for it to optimise.
)


def commands(record):
    """By what each one makes: its arguments, less the names of files that differ by nature."""
    found = {}
    for command in map(json.loads, record.read_text().splitlines()):
        text = re.sub(r"\0(-isystem|-I)\0", "\0-I", "\0".join(["", *command[1:]]))
        text = re.sub(r"\0(-o|-MF|--dependency-output|-ccbin)\0[^\0]*", "", text)
        text = re.sub(
            r"\0(-MMD|--generate-dependencies-with-compile|-Xcompiler|--compiler-options)(?=\0)", "", text
        )
        words = {word.strip("'") for word in text.split("\0")[1:]}
        sources = {word for word in words if re.search(r"\.(cpp|cuh?|o)$", word)}
        words = words - sources | set(re.findall(r",(-l\w+)", text))
        name = "".join(
            sorted({Path(source).name[0] for source in sources if "link" not in Path(source).name})
        )
        kind = "compile" if "-c" in words else "device link" if "-dlink" in words else "link"
        found[kind, name] = {kind_of(word) for word in words} - {None}
    return found


def kind_of(word):
    """A header folder is known by what it holds, and a library folder by what is linked from it."""
    if word.startswith("-L"):
        return None
    if word.startswith("-I"):
        for mark, name in (
            ("api/include$", "api"),
            ("python", "python"),
            ("/share$", "own"),
            ("/cuda[^/]*/", "cuda"),
        ):
            if re.search(mark, word.rpartition("site-packages")[2].replace("temp.linux-x86_64-cpython", "")):
                return f"-I<{name}>"
        return "-I<torch>" if re.search(r"torch[^/]*/include$", word) else None
    return word


def test_our_commands_are_those_of_torchs_helper(python_with, tmp_path):
    python, project = python_with(TORCH), write("project/setup.py", SETUP.encode()).parent
    for source in ("a.cpp", "b.cpp", "c.cpp", "d.cu", "e.cuh", "f.cu", "g.cu"):
        (project / source).touch()
    env = {"CXX": launcher("g++", "/usr/bin/g++"), "PYTORCH_NVCC": launcher("recorded", "nvcc")}
    env |= {
        "TORCH_CUDA_ARCH_LIST": "8.6;9.0+PTX",
        "CMAKE_C_COMPILER_LAUNCHER": "",
        "NVCC_CCBIN": "/usr/bin/g++",
    }
    for option in ("--stand-in", "--no-stand-in"):
        shutil.rmtree(project / "build", ignore_errors=True)
        build(project, python, option, env=env | {"RECORD": tmp_path / option})
    ours, torchs = commands(tmp_path / "--stand-in"), commands(tmp_path / "--no-stand-in")
    assert ours.keys() == torchs.keys() and len(ours) == 13
    variables = "CFLAGS", "CCSHARED", "LDSHARED", "LDCXXSHARED"
    code = f"import sysconfig; print(*map(sysconfig.get_config_var, {variables}))"
    pythons_own = set(run(python, "-c", code).stdout.split()) - {"-fPIC", "-shared"}
    differences = {}
    for step in ours:
        more = {word for word in ours[step] - torchs[step] if not re.fullmatch("|".join(ONLY_OURS), word)}
        less = {word for word in torchs[step] - ours[step] if not re.fullmatch("|".join(ONLY_TORCHS), word)}
        if step[0] == "device link":  # We repeat the compile's arguments, which it has no use for.
            more -= ours["compile", step[1]]
        if more or less - pythons_own:
            differences[step] = more, less - pythons_own
    assert differences == {}
