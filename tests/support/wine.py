"""Building for Windows on Linux, and running the result under wine."""

import os
import shutil
import sys
from pathlib import Path

from support import dlls
from support.commands import REPOSITORY, run

VARIABLES = {
    "WINEDEBUG": "-all",
    # Microsoft's own runtime where there is one, no dialogs, and no WMI, which Python would wait for.
    "WINEDLLOVERRIDES": "mscoree,mshtml=;winedbg.exe=;wbemprox=;"
    "msvcp140,vcruntime140,vcruntime140_1,msvcp140_atomic_wait=n,b",
    "KMP_AFFINITY": "disabled",
}


def cross_cmake(folder):
    """Options for clang-cl with no C runtime, since no registry has Microsoft's headers and libraries."""
    if not (compiler := Path(folder, "clang-cl")).exists():
        compiler.symlink_to(shutil.which(dlls.CLANG))
    return (
        *("-GNinja", "-DCMAKE_SYSTEM_NAME=Windows", "--no-warn-unused-cli"),
        *(f"-DCMAKE_{language}_COMPILER={compiler}" for language in ("C", "CXX")),
        *(f"-DCMAKE_{language}_FLAGS=/GS- /Gs99999" for language in ("C", "CXX")),
        *(f"-DCMAKE_LINKER={shutil.which(dlls.LINK)}", "-DCMAKE_RC_COMPILER=llvm-rc-19"),
        *(f"-DCMAKE_AR={shutil.which('llvm-lib-19')}", "-DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY"),
        "-DCMAKE_EXE_LINKER_FLAGS=/nodefaultlib /entry:start /manifest:no",
        "-DCMAKE_SHARED_LINKER_FLAGS=/nodefaultlib /noentry /manifest:no",
    )


def wine(*command, **options):
    """With pipes for all three streams, which a Windows Python needs here."""
    return run("wine", *command, input="", **options)


def windows_path(path):
    return "Z:" + str(Path(path).absolute()).replace("/", "\\")


def linux_path(text):
    return Path(text.strip()[2:].replace("\\", "/"))


def make_rig(folder):
    """A Windows Python with the test tools. It also brings Microsoft's runtime, which wine's System32 gets."""
    os.environ.update(VARIABLES, WINEPREFIX=str(folder / "wine"))
    python = folder / "python"
    if not (folder / "ready").exists():
        shutil.rmtree(folder, ignore_errors=True)
        conda = ("--yes", "--prefix", python, "--platform", "win-64", "--channel", "conda-forge")
        run("micromamba", "create", *conda, "python=3.12")
        shutil.rmtree(python / "lib", ignore_errors=True)  # To wine it is the same folder as Lib.
        target = (
            "--python-platform",
            "windows",
            "--python-version",
            "3.12",
            "--target",
            python / "Lib/site-packages",
        )
        tools = ("-r", REPOSITORY / "pyproject.toml", "pytest", "hypothesis", "trustme", "cmake")
        run("uv", "pip", "install", "--python", sys.executable, "--only-binary", ":all:", *target, *tools)
        run("winecfg", "-v", "win10", input="")
        for library in (
            *python.glob("msvcp140*.dll"),
            *python.glob("vcruntime140*.dll"),
            python / "vcomp140.dll",
        ):
            shutil.copy(library, folder / "wine/drive_c/windows/system32")
        (folder / "wine/drive_c/windows/system32/bcryptprimitives.dll").write_bytes(_random_numbers())
        # wine 8 aborts in this function, and shutil does without it.
        (python / "Lib/site-packages/wine.pth").write_text(
            "import _winapi; vars(_winapi).pop('CopyFile2', None)"
        )
        (folder / "ready").touch()
    return python / "python.exe"


def _random_numbers():
    """A DLL of Windows 10 that modules written in Rust import, and that wine 8 lacks."""
    source = """__declspec(dllimport) unsigned char SystemFunction036(void *, unsigned);
__declspec(dllexport) int ProcessPrng(void *bytes, unsigned size) { return SystemFunction036(bytes, size) != 0; }"""
    return dlls.built("bcryptprimitives.dll", (), source, (dlls.import_library("ADVAPI32.dll"),))[0]
