"""Time and memory at the largest real size and at ten times that, for archive members and for index pages."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.archives import torch_wheel
from support.server import Upstream

MEMBERS, LINKS = 13_500, 1_000


def cost_of(members: int, links: int, style: str) -> str:
    upstream = Upstream()
    upstream.style = style
    headers = {f"include/ATen/ops/group{n % 50}/op{n}.h": f"// {n}\n" * 200 for n in range(members)}
    upstream.publish(torch_wheel("2.9.1", "cpu", extra=headers))
    other = torch_wheel("2.1.0", "cpu")
    upstream.publish(
        *(other._replace(name=other.name.replace("2.1.0", f"2.1.{n}"), data=b"x") for n in range(links))
    )
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "provisioner", "libtorch", "2.9.1+cpu", "--quiet"]
        command += ["--source", "index", "--index-url", upstream.index, "--cache-dir", cache]
        # Through a small process, since a child's peak memory includes what its parent had.
        cost = subprocess.check_output(
            [sys.executable, Path(__file__).with_name("measure.py"), *command], text=True
        )
    upstream.close()
    return cost.strip()


def main() -> None:
    for title, members, links, style in (
        ("a tiny job", 0, 1, "json"),
        (f"{MEMBERS:,} members", MEMBERS, 1, "json"),
        (f"{10 * MEMBERS:,} members", 10 * MEMBERS, 1, "json"),
        *(
            (f"{count:,} links in {style}", 0, count, style)
            for style in ("json", "html")
            for count in (LINKS, 10 * LINKS)
        ),
    ):
        print(f"{title:24}{cost_of(members, links, style)}", flush=True)


if __name__ == "__main__":
    main()
