"""From an environment with only torch to an imported extension: a prebuilt wheel beside NVIDIA's toolkit.

    python benchmarks/prebuilt.py PYTHON WHEEL

PYTHON has torch 2.9.1+cu128 and pip, and is left unchanged. WHEEL is spatial-correlation-sampler as
`provision wheel --arch 8.6` builds it for that torch. micromamba must be on the PATH.
"""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from pathlib import Path

from measure import measure

PROJECT = "spatial-correlation-sampler"
IMPORT = "import spatial_correlation_sampler"


def publish(wheel: Path, folder: Path) -> None:
    """Among 200 whose names show another torch. They are empty, since none may be fetched."""
    folder.mkdir()
    name, version, tags = wheel.name.split("-", 2)
    for minor, cuda, python in product(
        (4, 5, 6, 7, 8, 10, 11, 12, 13, 14), (118, 126, 128, 130), range(9, 14)
    ):
        label, platform = f"torch2.{minor}cu{cuda}", tags.rpartition("-")[2]
        (folder / f"{name}-{version}+{label}-cp3{python}-cp3{python}-{platform}").touch()
    shutil.copy(wheel, folder)


def prebuilt(python: str, wheel: Path, work: Path) -> tuple[float, list[str]]:
    """Seconds, and what was asked of the server."""
    asked: list[str] = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, code: object = "", size: object = "") -> None:
            asked.append(self.path)

    publish(wheel, work / "page")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=str(work / "page"))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = ["--python", python, "--arch", "8.6", "--cache-dir", work / "cache", "-o", work / "taken"]
        page = f"http://127.0.0.1:{server.server_port}/"
        command = [sys.executable, "-m", "provisioner", "wheel", PROJECT, "--prebuilt", page, *options]
        seconds = measure(command, os.environ).wall
        server.shutdown()
    return seconds + install(python, work / "taken" / wheel.name, work / "ours", {}), asked


def with_toolkit(python: str, version: str, work: Path) -> float:
    home = work / "toolkit"
    create = ["micromamba", "create", "-qy", "-r", work / "mamba", "-p", home, "-c", "conda-forge"]
    seconds = measure([*create, "cuda-toolkit=12.8", "gxx=12"], os.environ).wall
    variables = {
        "CUDA_HOME": str(home),
        "CPATH": f"{home}/targets/x86_64-linux/include",
        "PATH": f"{home}/bin:{os.environ['PATH']}",
        "TORCH_CUDA_ARCH_LIST": "8.6",
    }
    return seconds + install(python, f"{PROJECT}=={version}", work / "theirs", variables)


def install(python: str, what: object, site: Path, variables: dict[str, str]) -> float:
    pip = [python, "-m", "pip", "install", "--no-build-isolation", "--no-deps", "--no-cache-dir", "--target"]
    seconds = measure([*pip, site, what], os.environ | variables).wall
    return seconds + measure([python, "-c", IMPORT], os.environ | {"PYTHONPATH": str(site)}).wall


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python")
    parser.add_argument("wheel", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ours, asked = prebuilt(options.python, options.wheel, Path(folder))
        print(f"--prebuilt   {ours:6.1f} s, asking for {', '.join(asked)}", flush=True)
        theirs = with_toolkit(options.python, options.wheel.name.split("-")[1], Path(folder))
    print(f"the toolkit  {theirs:6.1f} s: {ours / theirs:.3f} (at most 0.1)")
    return int(ours / theirs > 0.1 or any("torch2" in path for path in asked))


if __name__ == "__main__":
    sys.exit(main())
