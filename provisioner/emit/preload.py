"""What `provision emit cmake` prints: for include(), `cmake -C` or `--toolchain`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from provisioner.emit import quoting
from provisioner.emit.flags import BuildFlags
from provisioner.errors import ProvisionError
from provisioner.store.manifest import CMAKE_PACKAGES

_FORGET = """\
# A build folder keeps what it has found, also in the trees of an earlier choice.
foreach(_provision_tree IN LISTS _provision_trees)
  list(FIND _provision_now "${_provision_tree}" _provision_place)
  if(_provision_place EQUAL -1)
    get_cmake_property(_provision_names CACHE_VARIABLES)
    foreach(_provision_name IN LISTS _provision_names)
      string(FIND "$CACHE{${_provision_name}}/" "${_provision_tree}/" _provision_place)
      if(_provision_place EQUAL 0)
        unset(${_provision_name} CACHE)
      endif()
    endforeach()
  endif()
endforeach()
set(_provision_trees "${_provision_now}" CACHE INTERNAL "")"""


def preload_file(flags: BuildFlags, hooks: Path, arch: str | None, inputs: Iterable[Path]) -> str:
    """`inputs` are the files whose change, or whose appearing, could give another answer."""
    entries = {f"{name}_DIR": ("PATH", hooks / "share/cmake" / name) for name in CMAKE_PACKAGES}
    if flags.plan.ops:  # The project may spell their names in any way, so no NAME_DIR can be set.
        entries["CMAKE_SYSTEM_PREFIX_PATH"] = "PATH", hooks
    if flags.cuda_home:
        entries["CMAKE_CUDA_COMPILER"] = "FILEPATH", flags.cuda_home / "bin/nvcc"
        entries["CUDAToolkit_ROOT"] = "PATH", flags.cuda_home
    if flags.gcc_home:
        entries["CMAKE_C_COMPILER"] = "FILEPATH", flags.gcc_home / "bin/gcc"
        entries["CMAKE_CXX_COMPILER"] = "FILEPATH", flags.gcc_home / "bin/g++"
        if flags.cuda_home:
            entries["CMAKE_CUDA_HOST_COMPILER"] = entries["CMAKE_CXX_COMPILER"]
    trees = list(filter(None, (hooks, flags.prefix, flags.cuda_home, flags.gcc_home)))
    lines = [
        f"# torch {flags.plan}, from `provision emit cmake`.",
        *(
            f'set({name} {quoting.cmake(path)} CACHE {kind} "" FORCE)'
            for name, (kind, path) in entries.items()
        ),
        f"set(_provision_now {' '.join(map(quoting.cmake, trees))})",
        _FORGET,
        *([f"set(_torch_saw_PROVISION_ARCH {quoting.cmake(arch.replace(';', ' '))})"] if arch else []),
        # Only a file that was written while this build was configured is written again with it.
        "if(CMAKE_PARENT_LIST_FILE AND CMAKE_GENERATOR AND NOT CMAKE_CURRENT_LIST_FILE STREQUAL CMAKE_TOOLCHAIN_FILE)",
        f"  message(STATUS {quoting.cmake(f'libtorch: {flags.plan}, in {flags.prefix}')})",
        "  file(GLOB _provision_inputs CONFIGURE_DEPENDS",
        *(
            f"    {pattern}"
            for pattern in _patterns([*inputs, *(tree / "provision.json" for tree in trees[1:])])
        ),
        "  )",
        "  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${_provision_inputs})",
        "endif()",
    ]
    return "\n".join(lines)


def _patterns(files: Iterable[Path]) -> Iterator[str]:
    for file in dict.fromkeys(files):
        with suppress(ProvisionError):  # No CMake project can lie in such a folder.
            yield quoting.cmake(re.sub(r"[][*?]", r"[\g<0>]", file.as_posix()))
