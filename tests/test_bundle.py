"""Bundles: what they hold, and that they run with the cache gone."""

import os
import shutil
from pathlib import Path

import pytest

from support.builds import build_main, snapshot
from support.commands import cli, dynamic_section, error_of, json_of, needs, prefix_of, run_bare
from support.elves import library, loaded_by_the_real_loader, program, write

pytestmark = needs("patchelf")


@pytest.fixture
def main(upstream):
    upstream.publish_build()
    os.environ["LIBTORCH_CUDA_VERSION"] = "cu128"
    return build_main()


def test_a_bundle_runs_when_it_is_moved_and_the_cache_is_gone(main, cache):
    os.link(main, "twin")
    before, prefix = main.read_bytes(), prefix_of()
    text = cli("bundle", main, "-o", "out").stdout
    assert "lib/libtorch_cuda.so" in text and "needs glibc 2." in text and "libcuda.so.1" in text
    bundle = snapshot("out")
    assert {
        "lib/libcudnn_ops.so.9",
        "lib/libnvrtc-builtins.so.12.8",
        "lib/libcusolver.so.11",
    } <= bundle.keys()
    assert {"licenses/torch/LICENSE", "licenses/nvidia-cudnn-cu12/LICENSE"} <= bundle.keys()
    assert not [path for path in bundle if "nvtx" in path or "libc.so" in path or "libcuda.so" in path]
    assert all(
        data == (prefix / path).read_bytes() for path, data in bundle.items() if path.startswith("lib/")
    )
    assert not Path("out/lib/libc10.so").samefile(prefix / "lib/libc10.so")
    assert Path("twin").read_bytes() == before and b"provision-v1" not in bundle["bin/main"]

    shutil.rmtree(cache)
    moved = Path("out").rename("moved").absolute()
    assert run_bare(moved / "bin/main") == "42 cuda=1\n"
    assert "Library rpath: [$ORIGIN/../lib]" in dynamic_section(moved / "bin/main")
    assert json_of("doctor", moved / "bin/main")["faults"] == []


def test_the_users_own_libraries_come_along(main):
    lib = prefix_of() / "lib"
    write("own/libmine.so", library("libmine.so", ("libtorch.so",), search="runpath", path=lib))
    helper = write("helper", program([]))
    system = loaded_by_the_real_loader(helper)[0][0].parent
    cli("bundle", helper, write("serve", program(["libmine.so"], path=f"$ORIGIN/own:{system}")), "-o", "out")
    assert not Path("out/lib/libc.so.6").exists()
    loaded, missing = loaded_by_the_real_loader(Path("out/bin/serve").absolute())
    assert not missing and {path.parent.parent.name for path in loaded if path.name != "libc.so.6"} == {"out"}


def test_exclude_drops_a_part_with_what_only_it_needs_and_says_what_stops(main):
    result = cli("bundle", main, "-o", "out", "--exclude", "torch_cuda_linalg", "--exclude", "libcudnn_ops*")
    assert "without libtorch_cuda_linalg.so, this may stop working: torch.linalg" in result.stderr
    assert not {"libtorch_cuda_linalg.so", "libcusolver.so.11", "libcudnn_ops.so.9"} & set(
        os.listdir("out/lib")
    )
    assert run_bare("out/bin/main") == "42 cuda=1\n"
    assert "cannot start without libcublas.so.12" in error_of(
        "bundle", main, "-o", "x", "--exclude", "cublas", status=2
    )
    assert "names no library" in error_of("bundle", main, "-o", "x", "--exclude", "nothing", status=2)


def test_only_a_bundle_as_we_made_it_is_replaced(main):
    cli("bundle", main, "-o", "out")
    cli("bundle", main, "-o", "out", "--exclude", "cudnn_ops")
    assert not Path("out/lib/libcudnn_ops.so.9").exists()
    for folder in ("out", "mine"):
        write(f"{folder}/model.pt", b"weights")
        before = snapshot(folder)
        assert "model.pt" in error_of("bundle", main, "-o", folder)
        assert snapshot(folder) == before


def test_a_damaged_or_foreign_library_is_not_shipped(main):
    lib = prefix_of() / "lib"
    write("toolkit/libcudart.so.12", library("libcudart.so.12"))
    stray = write("stray", program(["libcudart.so.12", "libtorch.so"], path=f"$ORIGIN/toolkit:{lib}"))
    assert "outside the prefix" in error_of("bundle", stray, "-o", "out")
    assert "does not load libtorch" in error_of("bundle", write("plain", program([])), "-o", "out")
    with open(lib / "libc10.so", "ab") as file:
        file.write(b"stripped")
    assert "verify --repair" in error_of("bundle", main, "-o", "out")
    assert not list(Path().glob("*out*"))
