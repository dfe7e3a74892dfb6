"""As much of `torch` as setup.py files use, answered from the build that we provision."""

from __future__ import annotations

import atexit
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from provisioner.errors import ProvisionError
from provisioner.extension import architectures, classes, compilers, context, process, service
from provisioner.extension.command import BuildExtension
from provisioner.extension.recipe import NVCC_ARGS
from provisioner.model.versions import dotted, full_version, release_numbers
from provisioner.resolve import releases
from provisioner.resolve.host import host_graphics, host_platform
from provisioner.settings.architectures import VARIABLE, listed

_NEXT_STEP = "Keep its use out of setup.py, or build with the real torch and --no-build-isolation."


class TorchVersion(str):
    """Compares as a version, as torch's own does: "2.10.0" >= "2.9"."""

    def _against(self, other: object) -> int:
        text = ".".join(map(str, other)) if isinstance(other, (tuple, list)) else str(other)
        ours, theirs = ((*release_numbers(version), 0, 0, 0)[:3] for version in (self, text))
        return (ours > theirs) - (ours < theirs)

    def __eq__(self, other: object) -> bool:
        return str(self) == other if "+" in str(other) else self._against(other) == 0

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: object) -> bool:
        return self._against(other) < 0

    def __le__(self, other: object) -> bool:
        return self._against(other) <= 0

    def __gt__(self, other: object) -> bool:
        return self._against(other) > 0

    def __ge__(self, other: object) -> bool:
        return self._against(other) >= 0

    __hash__ = str.__hash__


class CUDAExtension(classes.CUDAExtension):
    def __init__(self, name: str, *args: Any, **kwargs: Any) -> None:
        # Code written for torch's helper calls into its .cu files, and would not load without them.
        if not process.target().flavour.is_cuda and not process.is_only_describing():
            raise SystemExit(
                f"error: {name} is a CUDA extension, and the flavour is cpu.\nChoose a CUDA flavour."
            )
        super().__init__(name, *args, **kwargs)


class _Module(ModuleType):
    def __init__(self, name: str, lazy: dict[str, Callable[[], object]]) -> None:
        super().__init__(name)
        self.__spec__, self.__path__, self._lazy = ModuleSpec(name, None, is_package=True), [], lazy

    def __getattr__(self, name: str) -> object:
        if name not in self._lazy:
            raise AttributeError(_lacks(f"{self.__name__}.{name}"))
        with process.ending_setup_on_error():
            return self._lazy[name]()


class _NoOtherModules:
    def find_spec(self, name: str, *_: object) -> None:
        if name.startswith("torch."):
            raise ModuleNotFoundError(_lacks(name), name=name)


def install() -> None:
    with process.ending_setup_on_error():
        target = process.target()
        context.update(target=vars(target), only_describing=process.is_only_describing())
        prefix = Path(classes.library_paths()[0]).parent
        if target.flavour.is_cuda:
            os.environ.setdefault("FORCE_CUDA", "1")  # How many projects are told to build without a GPU.
            if process.has_cuda_sources():
                _cuda_home()
    cuda = dotted(target.flavour.version) or None
    version = TorchVersion(full_version(target.version, target.flavour, host_platform()))
    has_openmp = host_platform().system.is_gnu
    parallel_info = f"ATen parallel backend: {'OpenMP' if has_openmp else 'native thread pool'}\n"

    _add("torch", __version__=version, compiled_with_cxx11_abi=_cxx11_abi)
    vars(sys.modules["torch"]).update(__path__=[str(prefix)], __file__=str(prefix / "__init__.py"))
    _add("torch.version", __version__=str(version), cuda=cuda, hip=None, rocm=None, xpu=None, debug=False)
    _add("torch.torch_version", TorchVersion=TorchVersion, __version__=version)
    _add("torch._C", {"_GLIBCXX_USE_CXX11_ABI": _cxx11_abi})
    _add("torch.__config__", parallel_info=lambda: parallel_info)
    _add("torch.backends")
    _add("torch.backends.openmp", is_available=lambda: has_openmp)
    _add("torch.backends.cuda", is_built=lambda: target.flavour.is_cuda)
    _add("torch.backends.cudnn", is_available=lambda: target.flavour.is_cuda)
    for absent in ("torch.backends.mps", "torch.mps", "torch.xpu"):
        _add(absent, is_available=lambda: False, is_built=lambda: False)
    _add(
        "torch.cuda",
        is_available=lambda: target.flavour.is_cuda,
        _is_compiled=lambda: target.flavour.is_cuda,
        current_device=lambda: 0,
        device_count=lambda: len(_capabilities()),
        get_device_capability=_device_capability,
        get_arch_list=lambda: [f"sm_{major}{minor}" for major, minor in _supported()],
    )
    _add("torch.utils", {"cmake_prefix_path": _cmake_prefix_path})
    _add("torch.utils.hipify")
    _add("torch.utils.hipify.hipify_python")
    _add(
        "torch.utils.cpp_extension",
        {"CUDA_HOME": _cuda_home},
        BuildExtension=BuildExtension,
        CppExtension=classes.CppExtension,
        CUDAExtension=CUDAExtension,
        include_paths=classes.include_paths,
        library_paths=classes.library_paths,
        **dict.fromkeys(("ROCM_HOME", "HIP_HOME", "CUDNN_HOME", "SYCL_HOME")),
        IS_HIP_EXTENSION=False,
        IS_WINDOWS=False,
        IS_LINUX=sys.platform == "linux",
        IS_MACOS=sys.platform == "darwin",
        COMMON_NVCC_FLAGS=list(NVCC_ARGS),
        TORCH_LIB_PATH=str(prefix / "lib"),
        _TORCH_PATH=str(prefix),
        _find_cuda_home=_cuda_home,
        _get_cuda_arch_flags=_gencode_args,
        get_cxx_compiler=lambda: compilers.compiler("CXX").command[0],
        is_ninja_available=lambda: True,
        load=_needs_real_torch("load"),
        load_inline=_needs_real_torch("load_inline"),
    )
    sys.meta_path.insert(0, _NoOtherModules())


def _add(name: str, lazy: dict[str, Callable[[], object]] | None = None, /, **attributes: object) -> None:
    module = sys.modules[name] = _Module(name, lazy or {})
    vars(module).update(attributes)
    parent, _, leaf = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], leaf, module)


def _lacks(name: str) -> str:
    return f"{name} is not in libtorch-provisioner's stand-in for torch. {_NEXT_STEP}"


def _needs_real_torch(name: str) -> Callable[..., NoReturn]:
    """Some setup.py files import these and never call them."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise SystemExit(f"error: {_lacks(f'torch.utils.cpp_extension.{name}')}")

    return refuse


@cache
def _cuda_home() -> str | None:
    """Also puts its nvcc on the PATH, since some projects run a bare `nvcc`."""
    if not process.target().flavour.is_cuda:
        return None
    home = _version_only_toolkit() if process.is_only_describing() else process.nvcc().home
    os.environ["CUDA_HOME"] = str(home)
    os.environ["PATH"] = os.pathsep.join((str(home / "bin"), os.environ.get("PATH", os.defpath)))
    return str(home)


def _version_only_toolkit() -> Path:
    """Reading metadata downloads no compiler, yet many a setup.py asks nvcc for its version even then."""
    home = Path(tempfile.mkdtemp(prefix="provision-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    for folder in ("bin", "include", "lib64"):
        (home / folder).mkdir()
    release = dotted(process.target().flavour.version)
    (home / "bin/nvcc").write_text(
        f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.0'\n"
    )
    (home / "bin/nvcc").chmod(0o755)
    return home


def _cxx11_abi() -> bool:
    if not process.is_only_describing():
        return process.flags().cxx11_abi
    target = process.target()
    return (release_numbers(target.version)[:2], target.flavour.version) >= ((2, 6), (12, 6))


def _cmake_prefix_path() -> str:
    if process.is_only_describing():
        return f"{Path(classes.library_paths()[0]).parent}/share/cmake"
    return f"{service.ask(service.cmake_prefix_path, vars(process.target()), False)}/share/cmake"


def _gencode_args(cflags: list[str] | None = None) -> list[str]:
    if process.is_only_describing():
        return []
    with process.ending_setup_on_error():
        return architectures.gencode_args(process.flags().plan, process.nvcc(), cflags or [])


def _supported() -> list[tuple[int, int]]:
    target = process.target()
    return (
        releases.architectures(target.version, target.flavour, host_platform())
        if target.flavour.is_cuda
        else []
    )


def _capabilities() -> list[tuple[int, int]]:
    """The GPUs that the build is for, which need not be in this machine."""
    named = [divmod(architecture.number, 10) for architecture in listed()]
    return (named or host_graphics().capabilities) if process.target().flavour.is_cuda else []


def _device_capability(device: object = None) -> tuple[int, int]:
    with process.ending_setup_on_error():
        if not (capabilities := _capabilities()):
            raise ProvisionError(
                "setup.py asks for a GPU's compute capability, and this host has no GPU.",
                f"Name the one to build for in {VARIABLE}.",
            )
    return capabilities[device if isinstance(device, int) else 0]
