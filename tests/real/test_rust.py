"""The real tch and wasmtime-wasi-nn crates, run under `env -i` from the cache and from a bundle."""

import json
import re
import shutil
from pathlib import Path

import pytest

from support.commands import dynamic_section, json_of, needs, prefix_of, run_bare
from support.real import build_cargo_example, check_linkage, selecting, write_model, x86_only

pytestmark = needs("cargo", "rustc")

TORCH = "2.4.0"  # What both examples must get from their provision.toml.


def torch_libraries(program):
    """Where the loader finds them under `env -i`."""
    listing = run_bare(program, LD_TRACE_LOADED_OBJECTS=1)
    return {Path(path).resolve() for path in re.findall(r"lib(?:torch|c10)\S* => (.*) \(0x", listing)}


def run_from_cache_and_bundle(program, arguments, build):
    """Its output, which must be the same from both."""
    output = run_bare(program, *arguments)
    cached = torch_libraries(program)
    assert {path.parent for path in cached} == {prefix_of(*selecting(build)).resolve() / "lib"}

    print(f"A bundle of {program.name}: {json_of('bundle', program, '-o', 'bundle')['bytes'] / 1e6:.0f} MB")
    moved = Path(shutil.move("bundle", "moved")).resolve()
    assert run_bare(moved / "bin" / program.name, *arguments) == output
    assert torch_libraries(moved / "bin" / program.name) == {moved / "lib" / path.name for path in cached}
    return output


@pytest.mark.parametrize("flavour", ["cpu", pytest.param("cu121", marks=x86_only)])
def test_cargo(flavour, example, python_with, tmp_path):
    program = build_cargo_example(example("cargo"), flavour)
    arguments, from_python = write_model(tmp_path, python_with)
    output = run_from_cache_and_bundle(program, arguments, (TORCH, flavour))
    assert json.loads(output.splitlines()[0]) == from_python
    assert ("[libtorch_cuda.so]" in dynamic_section(program)) == (flavour != "cpu")
    check_linkage(program, output, (TORCH, flavour))


def test_wasi_nn(example, python_with, tmp_path):
    project = example("wasi-nn")
    program = build_cargo_example(project, "cpu")
    arguments, from_python = write_model(tmp_path, python_with)
    output = run_from_cache_and_bundle(program, [project / "guest.wat", *arguments], (TORCH, "cpu"))
    assert json.loads(output) == from_python
    assert json_of("doctor", program)["faults"] == []
