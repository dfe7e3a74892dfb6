"""Published operator packages, in programs that run under `env -i`."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from support.archives import wheel
from support.commands import REPOSITORY, error_of, json_of, needs, prefix_of, provision, run, run_bare
from support.real import CPU_BUILD, CUDA_BUILD, build_cargo_example, selecting, x86_only

EXAMPLE = REPOSITORY / "hooks/operators"
INPUTS = ("0.5", "-1", "2")
SEVERAL = """import torch, torchaudio, torchvision, squareplus
class Several(torch.nn.Module):
    def forward(self, x):
        smooth = torch.ops.squareplus.forward(x, 4.0)
        padded = torch.zeros(1, 1, 4)
        torch.ops.torchaudio._lfilter_core_loop(smooth.reshape(1, 1, 3), torch.tensor([[0.5, 1.0]]), padded)
        sound = padded.flatten()[1:]
        boxes = torch.stack([x, x, x + 9, x + 9], 1)
        return torch.cat([sound, torch.ops.torchvision.nms(boxes, sound, 0.6).float()])
model = torch.jit.script(Several())
model.save("several.pt")
print(model(torch.tensor([0.5, -1, 2])).tolist())
"""


def with_packages(build):
    """The newest torchaudio names no torch, so an installer would take it, though it is for another CUDA."""
    return build[0], "torchvision", f"torchaudio<={build[0]}"


def exported(python):
    boxes = json.loads(run(python, EXAMPLE / "export_model.py", "model.pt", *INPUTS).stdout)
    assert len(boxes) == 32 and len(set(boxes)) > 16
    return pytest.approx(boxes, abs=1e-3)


def compiled(*options, name="detect"):
    flags = [shlex.split(provision("emit", kind, *options).stdout) for kind in ("cflags", "ldflags")]
    if not Path("detect.o").exists():
        run("c++", "-c", EXAMPLE / "detect.cpp", *flags[0])
    run("c++", "detect.o", "-o", name, "-Wl,--as-needed", *flags[1])
    return Path(name).absolute()


def result_of(program, model="model.pt", **variables):
    return json.loads(run_bare(program, model, *INPUTS, **variables).splitlines()[0])


def check_from_cache_and_bundle(program, model, expected):
    assert result_of(program, model, CUDA_VISIBLE_DEVICES="") == expected
    report = json_of("doctor", program, model)
    assert report["faults"] == [] and "missing-operator" not in str(report["notes"])
    provision("bundle", program, model, "-o", "bundle")
    moved = Path(shutil.move("bundle", "moved")).absolute()
    bundled = moved / "bin" / program.name
    assert result_of(bundled, moved / "models" / model, CUDA_VISIBLE_DEVICES="") == expected
    assert "provision-v1" not in run_bare(bundled, LD_TRACE_LOADED_OBJECTS=1)
    assert json_of("doctor", bundled, model)["faults"] == []
    shutil.rmtree(moved)


@pytest.mark.ci
def test_a_published_package_loads_and_registers_its_operators():
    Path("main.cpp").write_text(
        "#include <cstdio>\n#include <string>\n#include <vector>\n#include <ATen/core/operator_name.h>\n"
        "namespace c10 { struct Dispatcher { static Dispatcher& realSingleton();\n"
        "  const std::vector<OperatorName> getAllOpNames(); }; }\n"
        "int main() { for (auto& op : c10::Dispatcher::realSingleton().getAllOpNames()) puts(op.name.c_str()); }"
    )
    options = (*selecting(CPU_BUILD), "--ops", "torchvision")
    flags = " ".join(provision("emit", kind, *options).stdout for kind in ("cflags", "ldflags"))
    run("c++", "main.cpp", "-Wl,--as-needed", *shlex.split(flags))
    assert "\ntorchvision::nms\n" in run_bare("./a.out")
    assert "There are wheels for torch 2.8.0" in error_of(
        "libtorch", *selecting(CPU_BUILD), "--ops", "torchvision==0.23"
    )


@needs("cmake")
@pytest.mark.parametrize("version", ["2.9.1", "latest"])
def test_faster_rcnn_gives_pythons_boxes(version, example, python_with):
    project = example("operators")
    summary = json.loads(provision("libtorch", version, "--flavour", "cpu", "--json", cwd=project).stdout)
    expected = exported(python_with(*with_packages(CPU_BUILD)))  # 2.16 cannot export it.
    run("cmake", "-S", project, "-B", "build", f"-DCMAKE_PREFIX_PATH={summary['prefix']}")
    run("cmake", "--build", "build")
    run("cmake", "--install", "build", "--prefix", "installed")
    check_from_cache_and_bundle(Path("installed/bin/detect").absolute(), "model.pt", expected)


@pytest.mark.parametrize("profile", ["lean", "full"])
def test_a_cuda_prefix_runs_it_on_the_cpu(profile, python_with):
    expected = exported(python_with(*with_packages(CUDA_BUILD)))
    options = (*selecting(CUDA_BUILD), "--profile", profile)
    program = compiled(*options, "--ops", "torchvision torchaudio")
    assert result_of(program, CUDA_VISIBLE_DEVICES="") == expected
    assert json_of("doctor", program, "model.pt")["faults"] == []
    (fault,) = json_of("doctor", compiled(*options, "--ops", "torchaudio"), "model.pt", status=1)["faults"]
    assert "torchvision::nms, torchvision::roi_align" in fault["message"]


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no GPU")
@pytest.mark.parametrize("profile", ["lean", "full"])
def test_it_runs_on_a_gpu(profile, python_with):
    exported(python := python_with(*with_packages(CUDA_BUILD)))
    load = (
        "import torch, torchvision; torch.set_grad_enabled(False); model = torch.jit.load('model.pt', 'cuda')"
    )
    expected = run(python, "-c", f"{load}; print(model(torch.tensor([0.5, -1, 2]).cuda()).tolist())").stdout
    program = compiled(*selecting(CUDA_BUILD), "--profile", profile, "--ops", "torchvision")
    boxes, device = run_bare(program, "model.pt", *INPUTS).splitlines()
    assert device == "on cuda" and json.loads(boxes) == pytest.approx(json.loads(expected), abs=0.1)


@x86_only
def test_our_example_runs_beside_torchvision_and_torchaudio(example, python_with):
    python = python_with(*with_packages(CUDA_BUILD))
    ours = provision("wheel", example("setuptools"), *selecting(CUDA_BUILD), "--arch", "8.6").stdout.strip()
    run("uv", "pip", "install", "--no-deps", "--python", python, "--target", "site", ours)
    Path("several.py").write_text(SEVERAL)
    expected = pytest.approx(
        json.loads(run(python, "several.py", env={"PYTHONPATH": "site"}).stdout), abs=1e-6
    )
    packages = ("--ops", "torchvision", "--ops", "torchaudio", "--ops", ours)
    check_from_cache_and_bundle(compiled(*selecting(CPU_BUILD), *packages), "several.pt", expected)
    assert (
        result_of(compiled(*selecting(CUDA_BUILD), *packages), "several.pt", CUDA_VISIBLE_DEVICES="")
        == expected
    )
    lacking = compiled(*selecting(CPU_BUILD), "--ops", "torchvision")
    faults = json_of("doctor", lacking, "several.pt", status=1)["faults"]
    assert [fault["message"].split()[-1] for fault in faults] == ["squareplus.", "torchaudio."]
    assert prefix_of(*selecting(CPU_BUILD), *packages, "--offline").exists()


@needs("cargo", "rustc")
def test_rust_runs_it_through_the_cargo_hook(example, python_with):
    project = example("cargo")
    with open(project / "provision.toml", "a") as settings:
        settings.write('ops = ["torchvision"]\n')
    expected = exported(python_with("2.4.0", "torchvision"))
    check_from_cache_and_bundle(build_cargo_example(project, "cpu"), "model.pt", expected)


@pytest.mark.parametrize("version", ["2.9.1", "latest"])
def test_the_docs_call_an_operator_without_headers(version):
    (function,) = re.findall(r"(?s)```cpp\n(.*?)```", (REPOSITORY / "docs/operators.md").read_text())
    main = "int main() { return nms(at::arange(8.f).reshape({2, 4}), at::arange(2.f), 0.5).numel(); }"
    Path("main.cpp").write_text(f"{function}#include <ATen/ops/arange.h>\n{main}")
    options = (version, "--flavour", "cpu", "--ops", "torchvision")
    flags = " ".join(provision("emit", kind, *options).stdout for kind in ("cflags", "ldflags"))
    run("c++", "main.cpp", *shlex.split(flags))
    run("env", "-i", "./a.out", status=2)


def test_torchs_own_operators_and_a_librarys_twin_are_known_from_real_files(python_with):
    quantize = "torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.LSTM(2, 2)))"
    run(
        python_with(*with_packages(CPU_BUILD)),
        "-c",
        f"import torch; torch.jit.script({quantize}).save('q.pt')",
    )
    assert "missing-operator" not in str(json_of("doctor", compiled(*selecting(CPU_BUILD)), "q.pt"))
    source = 'TORCH_LIBRARY(twin, m) { m.def("add_one_to_each(Tensor x) -> Tensor"); }'
    Path("twin.cpp").write_text(f"#include <torch/library.h>\n{source}")
    run(
        "c++",
        "-shared",
        "-fPIC",
        "twin.cpp",
        *shlex.split(provision("emit", "cflags", *selecting(CPU_BUILD)).stdout),
    )
    data = Path("a.out").read_bytes()
    twins = wheel("twin", "1", {"twin/_C.so": data, "twin/_C_avx2.so": data + b"\0"}).save(Path.cwd())
    assert json_of("libtorch", *selecting(CPU_BUILD), "--ops", twins)["ops"][0]["libraries"] == ["twin/_C.so"]
