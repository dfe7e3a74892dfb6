"""Tiny real Windows programs and DLLs, and a torch of them. Under Windows they come from a folder that Linux filled."""

import os
import re
import subprocess
import tempfile
import zlib
from functools import cache
from pathlib import Path

CLANG, LINK = "clang-19", "lld-link-19"
WARP_SIZE = "?warp_size@cuda@at@@YAHXZ"
# What is imported from a DLL that is only named, and that wine or Windows really has.
_REAL = {
    "KERNEL32.dll": "ExitProcess",
    "ADVAPI32.dll": "SystemFunction036",
    "VCRUNTIME140.dll": "memcpy",
    "WS2_32.dll": "WSAGetLastError",
}
_EXPORT, _IMPORT = "__declspec(dllexport)", "__declspec(dllimport)"
HEADER = f"""#ifdef __cplusplus
extern "C" {{
#endif
{_IMPORT} extern int c10_has_cuda;
{_IMPORT} int torch_answer(void);
{_IMPORT} void ExitProcess(int);
#ifdef __cplusplus
}}
#endif
"""
MAIN = "int start(void) { ExitProcess(torch_answer() + c10_has_cuda); return 0; }\n"
_CUDA = f"""{_IMPORT} extern int c10_has_cuda;
int start(void) {{ return c10_has_cuda = 1; }}
{_EXPORT} int warp_size(void) __asm__("{WARP_SIZE}"); int warp_size(void) {{ return 32; }}"""
# By component, each DLL and what it needs, as in the wheels for Linux.
NVIDIA = {
    "cuda-runtime": {"cudart64_12.dll": ()},
    "cublas": {"cublas64_12.dll": ("cublasLt64_12.dll",), "cublasLt64_12.dll": ()},
    "cusparse": {"cusparse64_12.dll": ("nvJitLink_120_0.dll",)},
    "nvjitlink": {"nvJitLink_120_0.dll": ()},
    "cudnn": {"cudnn64_9.dll": (), "cudnn_ops64_9.dll": ()},
}


def _marker(name):
    return _REAL.get(name, re.sub(r"\W", "_", name.lower()))


@cache
def built(name, needed=(), source="", linked=(), more_options=()):
    """The file and its import library. It imports from each of `needed`, and may call the `linked` libraries."""
    key = re.sub(r"\W", "_", name) + f"-{zlib.crc32(ascii((needed, source, more_options)).encode())}"
    if (folder := os.environ.get("PROVISION_TEST_DLLS")) and Path(folder, key).exists():
        return Path(folder, key).read_bytes(), Path(folder, f"{key}.lib").read_bytes()
    with tempfile.TemporaryDirectory() as scratch:

        def run(*command):
            subprocess.run(command, cwd=scratch, check=True, stdout=subprocess.DEVNULL)

        Path(scratch, "code.c").write_text(f"{_EXPORT} int {_marker(name)}(void) {{ return 1; }}\n{source}")
        run(CLANG, "--target=x86_64-pc-windows-msvc", "-c", "code.c")
        options = ["/entry:start" if "start(" in source else "/noentry"]
        options += ["/subsystem:console"] if name.endswith(".exe") else ["/dll"]
        options += more_options
        for number, library in enumerate((*map(import_library, needed), *linked)):
            Path(scratch, f"{number}.lib").write_bytes(library)
            options.append(f"{number}.lib")
        options += [f"/include:__imp_{_marker(need)}" for need in needed]
        run(LINK, "code.o", "/nodefaultlib", "/timestamp:1", f"/out:{name}", "/implib:out.lib", *options)
        files = Path(scratch, name).read_bytes(), Path(scratch, "out.lib").read_bytes()
    if folder:
        Path(folder, key).write_bytes(files[0])
        Path(folder, f"{key}.lib").write_bytes(files[1])
    return files


@cache
def import_library(name):
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "a.def").write_text(f'LIBRARY "{name}"\nEXPORTS\n{_marker(name)}\n')
        subprocess.run([LINK, "/lib", "/def:a.def", "/machine:x64", "/out:a.lib"], cwd=scratch, check=True)
        return Path(scratch, "a.lib").read_bytes()


def torch_dlls(is_cuda, *, more_needs=(), answer="torch_answer"):
    """By their -l names."""
    c10 = built("c10.dll", ("KERNEL32.dll", "VCRUNTIME140.dll"), f"{_EXPORT} int c10_has_cuda;")
    cpu = built(
        "torch_cpu.dll",
        ("C10.DLL", "WS2_32.dll", *more_needs),
        f"{_EXPORT} int {answer}(void) {{ return 42; }}",
    )
    files = {
        "c10": c10,
        "torch_cpu": cpu,
        "torch": built("torch.dll"),
        "torch_python": built("torch_python.dll", ("python310.dll",)),
    }
    if is_cuda:
        needs = ("c10_cuda.dll", "cublas64_12.dll", "cusparse64_12.dll", "cudnn64_9.dll")
        files["c10_cuda"] = built("c10_cuda.dll", ("cudart64_12.dll",))
        files["torch_cuda"] = built("torch_cuda.dll", needs, _CUDA, (c10[1],))
        files["caffe2_nvrtc"] = built("caffe2_nvrtc.dll", ("nvcuda.dll",))
    return files


def main_program(is_cuda=False, needed=(), delayed=()):
    """It exits with 42, or with 43 if CUDA is loaded."""
    torch = torch_dlls(is_cuda)
    needs = ("KERNEL32.dll", *["torch_cuda.dll"] * is_cuda, *delayed, *needed)
    source = HEADER + MAIN + "void __delayLoadHelper2(void) {}" * bool(delayed)
    options = tuple(f"/delayload:{name}" for name in delayed)
    return built("main.exe", needs, source, (torch["c10"][1], torch["torch_cpu"][1]), options)[0]


def libtorch_files(version, flavour, padding=b"", **options):
    files = {"include/torch/csrc/api/include/torch/torch.h": HEADER, "include/ATen/ATen.h": f"// {version}\n"}
    files |= {"share/cmake/Torch/TorchConfig.cmake": "", "lib/dnnl.lib": "a large static library"}
    for name, (library, imports) in torch_dlls(flavour != "cpu", **options).items():
        files |= {f"lib/{name}.dll": library, f"lib/{name}.lib": imports}
    files["lib/torch_cpu.dll" if flavour == "cpu" else "lib/torch_cuda.dll"] += padding
    return files


def nvidia_files(component, padding=b""):
    top = f"nvidia/{component.replace('-', '_')}/bin"
    return {
        f"{top}/{name}": built(name, needed)[0] + padding * ("cudart" not in name)
        for name, needed in NVIDIA[component].items()
    }
