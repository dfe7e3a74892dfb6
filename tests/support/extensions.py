"""A tiny extension project, and what its builds need without a network."""

import importlib.metadata
import io
import os
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import provisioner
from support.archives import nvidia_wheel, nvidia_wheels, torch_wheel, wheel
from support.builds import script
from support.commands import run

# The default suite has no real nvcc; tests/real does. This one logs its arguments and runs c++.
FAKE_NVCC = r"""#!/bin/sh
case $1 in
  --version | -V) echo 'Cuda compilation tools, release 13.0, V13.0.88'; exit ;;
  --list-gpu-arch) printf 'compute_%s\n' 75 80 86 89 90 100 110 120; exit ;;
esac
[ -z "$NVCC_SAYS" ] || { echo "$NVCC_SAYS"; exit 1; }
echo "$@" >> "$NVCC_LOG"
case "$*" in *-dlink*) for last; do :; done; exec c++ -x c++ -c /dev/null -o "$last" ;; esac
for word; do
  shift
  case $previous:$word in
    -o:* | -MF:*) set -- "$@" "$word" ;;
    -ccbin:* | -gencode:* | *:-ccbin | *:-Xcompiler | *:--expt* | *:-gencode* | *:-arch*) ;;
    *) set -- "$@" "$word" ;;
  esac
  previous=$word
done
exec c++ -x c++ "$@"
"""
MODULE = """#include <Python.h>
#include <torch/torch.h>
int kernel();
PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1};
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "answer", torch_answer());
#ifdef PROVISION_WITH_CUDA
  PyModule_AddIntConstant(module, "kernel", kernel());
#else
  PyModule_AddIntConstant(module, "kernel", 0);
#endif
  return module;
}
"""
OURS = "from provisioner.setuptools import *"
TORCHS = "import torch\nfrom torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension, CUDA_HOME"
CPP = 'CppExtension("package._C", ["module.cpp"])'
CUDA = 'CUDAExtension("package._C", ["module.cpp", "kernel.cu"], libraries=["cublas", "cuda"])'


def setup_py(imports, extension, more="", *, named=True):
    identity = 'name="package", version="1.0", ' if named else ""
    return f"""from setuptools import setup
{imports}
setup({identity}packages=["package"], ext_modules=[{extension}], cmdclass={{"build_ext": BuildExtension}}, {more})
"""


def make_project(
    setup, tables="", *, backend="setuptools.build_meta", requires='"libtorch-provisioner", "setuptools"'
):
    Path("package").mkdir(exist_ok=True)
    files = {
        "setup.py": setup,
        "pyproject.toml": f'[build-system]\nrequires = [{requires}]\nbuild-backend = "{backend}"\n{tables}\n',
        "MANIFEST.in": "include *.h",
        "package/__init__.py": "",
        "module.cpp": MODULE,
        "kernel.h": "#define SEVEN 7\n",
        "kernel.cu": '#include <ATen/cuda/CUDAContext.h>\n#include "kernel.h"\nint kernel() { return SEVEN; }\n',
    }
    for path, text in files.items():
        Path(path).write_text(text)


def install_torch(site, version, flavour):
    """As pip lays it out, with a package that loads its libraries on import."""
    shutil.rmtree(Path(site, "torch"), ignore_errors=True)
    for file in (torch_wheel(version, flavour), *(nvidia_wheels(flavour) if flavour != "cpu" else ())):
        zipfile.ZipFile(io.BytesIO(file.data)).extractall(site)
    version_file = Path(site, "torch/version.py")
    version_file.write_text(version_file.read_text().replace(": Optional[str]", ""))
    Path(site, "torch/__init__.py").write_text(
        """import ctypes, glob, os
from . import version
__version__ = version.__version__
def compiled_with_cxx11_abi(): return True
for name in ("nvJitLink", "cublasLt", "cublas.", "cusparse", "cudnn.", "cudart", "cupti"):
    for path in glob.glob(f"{__path__[0]}/../nvidia/*/lib/lib{name}*"):
        ctypes.CDLL(path)
ctypes.CDLL(f"{__path__[0]}/lib/libtorch_python.so")
"""
    )


def build_requirements(folder):
    """Wheels that lead an isolated build to the packages of this environment."""
    places = (Path(provisioner.__file__).parents[1], sysconfig.get_path("purelib"))
    path_file = f"import sys; sys.path += {[str(place) for place in places]!r}\n"
    for name in ("libtorch-provisioner", "setuptools", "wheel", "packaging", "numpy", "ninja", "psutil"):
        version = importlib.metadata.version(name) if name == "setuptools" else "1"
        info = f"{name.replace('-', '_')}-{version}.dist-info"
        members = {f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"}
        if name in ("libtorch-provisioner", "setuptools"):
            members[f"{info}/entry_points.txt"] = importlib.metadata.distribution(name).read_text(
                "entry_points.txt"
            )
            members[f"{name}.pth"] = path_file
        wheel(name, version, members, tag="py3-none-any").save(folder)
    return folder


@pytest.fixture(scope="session")
def requirements(tmp_path_factory):
    return build_requirements(tmp_path_factory.mktemp("requirements"))


@pytest.fixture
def cuda_13(environment, upstream):
    upstream.publish_build("2.13.0", "cu130", padding=2_500_000)
    upstream.publish(
        nvidia_wheel("nvvm", "cu130"), nvidia_wheel("cuda-nvcc", "cu130", extra={"bin/nvcc": FAKE_NVCC})
    )
    script("nvcc", "echo 'Cuda compilation tools, release 11.8, V11.8.89'")
    os.environ.update(
        LIBTORCH_VERSION="2.13.0", LIBTORCH_CUDA_VERSION="cu130", NVCC_LOG=str(Path("nvcc.log").absolute())
    )


def wheel_contents(wheel=None):
    with zipfile.ZipFile(wheel or next(Path("dist").glob("*.whl"))) as archive:
        archive.extractall("site")
    return next(Path("site").glob("*.dist-info/METADATA")).read_text()


def hook(name, *arguments, backend="setuptools.build_meta", **options):
    """Call a build backend as a frontend does, without the wait for an isolated environment."""
    code = (
        f"import os, {backend} as backend; os.makedirs('dist', exist_ok=True); backend.{name}(*{arguments!r})"
    )
    result = run(sys.executable, "-c", code, **options)
    return result.stdout + result.stderr


def build_wheel(**options):
    return hook("build_wheel", "dist", **options)


def python(code, **options):
    return run(sys.executable, "-c", code, env={"PYTHONPATH": Path("site").absolute()}, cwd="/", **options)
