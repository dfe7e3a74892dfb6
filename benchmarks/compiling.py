"""What --arch and ccache save: three builds of one project by `provision wheel`.

    python benchmarks/compiling.py causal-conv1d==1.7.0 CAUSAL_CONV1D_FORCE_BUILD=TRUE

The first, for all the architectures that the project names, can take most of an hour of CPU time.
--as-it-comes takes the CPU seconds of an earlier run in its place.
"""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from measure import Cost, measure

TARGETS = {"--arch": 0.3, "again": 0.15}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", help="an sdist or name==version, so that each build gets a fresh folder")
    parser.add_argument("variables", nargs="*", metavar="NAME=VALUE", help="the project's own switches")
    parser.add_argument("--torch", default="2.9.1+cu128")
    parser.add_argument("--arch", default="8.6")
    parser.add_argument("--as-it-comes", type=float, metavar="SECONDS")
    parser.add_argument("--output", type=Path, help="a folder in which to keep the wheel")
    options = parser.parse_args()
    if not shutil.which("ccache"):
        parser.error("ccache is not on the PATH")
    if os.path.isdir(options.source) or not all("=" in each for each in options.variables):
        parser.error("give an sdist or name==version, and then only NAME=VALUE")

    provision = [sys.executable, "-m", "provisioner"]
    # The user's own indexes and cache serve. Downloads are not what is measured, so they come first.
    environment = os.environ | dict(each.split("=", 1) for each in options.variables)
    environment.pop("PROVISION_ARCH", None)
    measure([*provision, "libtorch", options.torch, "--profile", "build", "--nvcc"], environment)
    with tempfile.TemporaryDirectory() as folder:

        def build(*arguments: str, **variables: str) -> Cost:
            command = [*provision, "wheel", options.source, "--torch", options.torch, *arguments]
            return measure(
                [*command, "--output", options.output or folder],
                environment | {"CCACHE_DIR": f"{folder}/ccache"} | variables,
            )

        whole = options.as_it_comes or build(CCACHE_DISABLE="1").cpu
        first, again = build("--arch", options.arch), build("--arch", options.arch)

    ratios = {"--arch": first.cpu / whole, "again": again.cpu / first.cpu}
    print(f"as it comes  {whole:7.0f} s CPU")
    for (name, ratio), cost in zip(ratios.items(), (first, again), strict=True):
        print(
            f"{name:12} {cost.cpu:7.0f} s CPU, {cost.wall:5.0f} s wall: {ratio:.3f} (at most {TARGETS[name]})"
        )
    return int(any(ratio > TARGETS[name] for name, ratio in ratios.items()))


if __name__ == "__main__":
    sys.exit(main())
