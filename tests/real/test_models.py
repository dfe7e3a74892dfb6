"""AOTInductor's real packages, and a real system library in a bundle."""

import ctypes.util
import json
import os
from pathlib import Path

import pytest

from support.commands import json_of, needs, prefix_of, provision, run, run_bare
from support.elves import loaded_by_the_real_loader, program, write
from support.real import CPU_BUILD, selecting

INPUTS = ("0.5", "-1", "2")


@needs("cmake", "make", "patchelf")
def test_the_example_matches_python_from_the_cache_and_from_a_bundle(example, python_with):
    project, prefix = example("aotinductor"), prefix_of(*selecting(CPU_BUILD))
    run("cmake", "-S", project, "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", "build")

    def export(version):
        output = run(python_with(version), project / "export_model.py", f"{version}.pt2", *INPUTS).stdout
        notes = json_of("doctor", "build/run_model", f"{version}.pt2")["notes"]
        return json.loads(output), [note["message"] for note in notes if note["kind"] != "no-gpu"]

    model = f"{CPU_BUILD[0]}.pt2"
    expected, notes = export(CPU_BUILD[0])
    assert notes == []
    assert json.loads(run_bare("build/run_model", model, *INPUTS)) == pytest.approx(expected, abs=1e-6)

    provision("bundle", "build/run_model", model, "-o", "bundle")
    result = run("env", "-i", "LD_DEBUG=files", "bundle/bin/run_model", f"bundle/models/{model}", *INPUTS)
    assert json.loads(result.stdout) == pytest.approx(expected, abs=1e-6)
    assert "file=libtorch.so" in result.stderr and str(prefix) not in result.stderr

    (note,) = export("2.13.0")[1]
    assert "compiled for a newer torch" in note


@needs("patchelf")
@pytest.mark.skipif(not ctypes.util.find_library("openblas"), reason="OpenBLAS is not installed")
def test_a_bundle_carries_openblas_with_what_it_needs():
    lib = prefix_of(*selecting(CPU_BUILD)) / "lib"
    serve = write("serve", program(["libtorch_cpu.so", "libopenblas.so.0"], path=lib))
    provision("bundle", serve, "--include", "openblas", "-o", "bundle")
    loaded, missing = loaded_by_the_real_loader(Path("bundle/bin/serve").absolute())
    outside = {path.name.partition(".so")[0] for path in loaded if not path.is_relative_to(Path.cwd())}
    assert not missing and "libopenblas.so.0" in os.listdir("bundle/lib")
    assert outside <= {"libc", "libm", "libdl", "librt", "libpthread", "libutil", "libstdc++", "libgcc_s"}
