"""Our CMake package on real files, with upstream's as the judge."""

import re
from pathlib import Path

from support.commands import REPOSITORY, json_of, needs, provision, run
from support.real import CUDA_BUILD, selecting

pytestmark = needs("cmake", "make")
PROJECTS = REPOSITORY / "tests/real/projects"

# What upstream's file leaves behind and ours does not.
LEFT_OUT = {
    "it looks for these on its way, and uses none": r"(?i)_?_?(python|mkl|kineto).*|.*nvtx3?_dir|.*nvToolsExt.*",
    "it finds Caffe2 as a package of its own": r"Caffe2_(CON|DIR|VERSION).*",
    "they serve the build of torch itself": r"CUDA_NVRTC_SHORTHASH|CUDA_PROPAGATE_HOST_FLAGS_BLOCKLIST",
    "they are its temporaries": r"_.*|[a-z_]+|old_\w+|\w+_(PAR|readable)|FIND_PACKAGE_MESSAGE_\w+"
    r"|PROJECT_RANDOM_BINARY_DIR|SUPPRESS_WARNING_FLAGS",
}
# What both define, with other values.
DIFFERENT = {
    "the torch target carries all the rest": r"TORCH_LIBRARIES",
    "the prefix's headers are added": r"CUDA_INCLUDE_DIRS",
    "the driver's stub is found": r"CUDA_CUDA_LIBRARY",
    "they say how the file was found": r"Torch_(CONFIG|CONSIDERED_CONFIGS|DIR)|CMAKE_CUDA_COMPILER_PRODUCED_OUTPUT",
}


def interface(folder, *options):
    command = ("cmake", "-S", PROJECTS / "cmake_interface", "-B", folder, *options)
    provision(
        "exec", *selecting(CUDA_BUILD), "--nvcc", "--", *command, env={"TORCH_CUDA_ARCH_LIST": "8.6;9.0+PTX"}
    )
    rows = (line.split(" ", 2) for line in Path(folder, "interface.txt").read_text().splitlines())
    definitions = set(Path(folder, "definitions.txt").read_text().split(";"))
    return {(kind, name): value for kind, name, value in rows}, definitions


def test_we_define_what_upstream_defines():
    prefix = Path(json_of("libtorch", *selecting(CUDA_BUILD))["prefix"])
    # A prefix as upstream made it.
    Path("upstream/share").mkdir(parents=True)
    run("cp", "-r", prefix / "share/cmake", "upstream/share")
    for name in ("include", "lib"):
        Path("upstream", name).symlink_to(prefix / name)
    package = Path("upstream/share/cmake/Torch").absolute()
    if (kept := package / "TorchConfig.upstream.cmake").exists():
        kept.replace(package / "TorchConfig.cmake")

    ours, our_definitions = interface("ours")
    theirs, their_definitions = interface(
        "theirs", f"-DTorch_DIR={package}", f"-DCMAKE_LIBRARY_PATH={prefix}/lib"
    )
    assert ("variable", "Caffe2_DIR") in theirs and "USE_DISTRIBUTED" in their_definitions
    assert our_definitions - {"_GLIBCXX_USE_CXX11_ABI=1"} == their_definitions

    def is_listed(name, table):
        return any(re.fullmatch(pattern, name) for pattern in table.values())

    def is_left_out(kind, name):
        return is_listed(name, LEFT_OUT) if kind == "variable" else re.match(r"(?i)_|python", name)

    def plain(value):
        value = value.replace(str(package.parents[2]), str(prefix))
        # Each library comes from the prefix if that has it, and no warning is silenced.
        value = re.sub(
            r"/[^;]*/(lib[^/;]+\.so)\b",
            lambda found: found[1] if (prefix / "lib" / found[1]).exists() else found[0],
            value,
        )
        return re.sub(r"[ ;]-Xcudafe[ ;][^ ;]+|^(1|ON)$", lambda found: "TRUE" * bool(found[1]), value)

    wanted = {key: value for key, value in theirs.items() if not is_left_out(*key)}
    assert sorted(wanted.keys() - ours.keys()) == []
    assert {
        name: (value, ours[kind, name])
        for (kind, name), value in wanted.items()
        if plain(value) != plain(ours[kind, name]) and not is_listed(name, DIFFERENT)
    } == {}
    assert ours["variable", "CUDA_cublas_LIBRARY"] == f"{prefix}/lib/libcublas.so"
