"""Serve the real 2.9.1 cu128 wheels from nginx over TLS on loopback, and run us and uv against it in turn.

Run it with the Python of an environment that has us, uv and trustme, such as the one that tests/run
makes. It needs nginx, an x86-64 host, and 18 GB in the work folder, where the wheels stay for next time.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import trustme
from measure import Cost, clean_environment, measure, median

from provisioner.lock.file import read_lock
from provisioner.model.plan import Plan

BIN = Path(sys.executable).parent
BUILD = "2.9.1+cu128"
# It pins the same NVIDIA wheels.
SECOND_BUILD = "2.9.0+cu128"
CASES = ("cold", "throttled", "lean", "build", "cached", "second")
NGINX = """
daemon off;
user {user};
pid nginx.pid;
error_log stderr;
events {{}}
http {{
  access_log off;
  types {{ text/html html; }}
  default_type application/octet-stream;
  client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
  uwsgi_temp_path temp; scgi_temp_path temp;
  ssl_certificate server.pem;
  ssl_certificate_key server.pem;
  ssl_protocols TLSv1.3;
  root site;
  server {{ listen 127.0.0.1:{fast} ssl; }}
  server {{ listen 127.0.0.1:{slow} ssl; limit_rate 10000000; }}
}}
"""


def make_site(work: Path) -> Plan:
    """The only step that uses the real index."""
    (work / "project").mkdir(parents=True, exist_ok=True)
    options = ["--source", "index", "--cache-dir", work / "ours", "--quiet"]
    for command in (["lock", BUILD, SECOND_BUILD], ["cache", "mirror", work / "site/files"]):
        subprocess.run(
            [BIN / "provision", *command, *options],
            cwd=work / "project",
            check=True,
            stdout=subprocess.DEVNULL,
        )
    plans = read_lock(work / "project/libtorch.lock").plans
    wheels = {file for plan in plans for file in plan.artifacts if file.is_wheel}
    for name in {wheel.name for wheel in wheels}:
        links = (
            f'<a href="/files/{w.filename}#sha256={w.sha256}">{w.filename}</a>'
            for w in wheels
            if w.name == name
        )
        (work / "site/simple" / name).mkdir(parents=True, exist_ok=True)
        (work / "site/simple" / name / "index.html").write_text("\n".join(links))
    return next(plan for plan in plans if BUILD.startswith(plan.version))


@contextmanager
def nginx(work: Path) -> Iterator[dict[str, int]]:
    authority = trustme.CA()
    authority.cert_pem.write_to_path(str(work / "authority.pem"))
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(str(work / "server.pem"))
    with socket.create_server(("127.0.0.1", 0)) as fast, socket.create_server(("127.0.0.1", 0)) as slow:
        ports = {"fast": fast.getsockname()[1], "slow": slow.getsockname()[1]}
    (work / "nginx.conf").write_text(NGINX.format(user=work.owner(), **ports))
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin") or sys.exit(
        "nginx is not installed."
    )
    server = subprocess.Popen([program, "-p", work, "-c", "nginx.conf"])
    try:
        time.sleep(1)
        yield ports
    finally:
        server.terminate()
        server.wait()


class Bench:
    def __init__(self, work: Path, plan: Plan, ports: dict[str, int]) -> None:
        self.work, self.ports = work, ports
        self.environment = clean_environment() | {"SSL_CERT_FILE": str(work / "authority.pem")}
        # uv gets the same wheels as we do, less those that we read only for headers, and checks their digests.
        wheels = (plan.torch, *(wheel for wheel in plan.wheels if wheel.name not in plan.unpinned))
        lines = (f"{wheel.name}=={wheel.version} --hash=sha256:{wheel.sha256}\n" for wheel in wheels)
        (work / "requirements.txt").write_text("".join(lines))

    def clear(self) -> None:
        for folder in ("ours", "uv"):
            shutil.rmtree(self.work / folder, ignore_errors=True)
        os.sync()

    def ours(self, *arguments: str, port: str = "fast") -> Cost:
        return measure(self.command(arguments, port), self.environment)

    def downloaded_bytes(self, *arguments: str) -> int:
        output = subprocess.check_output(self.command((*arguments, "--json"), "fast"), env=self.environment)
        return int(json.loads(output)["downloaded_bytes"])

    def command(self, arguments: tuple[str, ...], port: str) -> list[str | Path]:
        sources = ["--source", "index", "--index-url", self.index(port)]
        return [BIN / "provision", *arguments, "--quiet", *sources, "--cache-dir", self.work / "ours"]

    def uv(self, port: str) -> Cost:
        command = [BIN / "uv", "pip", "install", "--quiet", "--python", sys.executable]
        command += ["--python-version", "3.10"]  # Whose wheel of torch we take.
        command += ["--no-deps", "--require-hashes", "--requirement", self.work / "requirements.txt"]
        command += ["--index-url", self.index(port), "--cache-dir", self.work / "uv/cache"]
        return measure([*command, "--target", self.work / "uv/site"], self.environment)

    def index(self, port: str) -> str:
        return f"https://127.0.0.1:{self.ports[port]}/simple"

    def cold(
        self, runs: int, *options: str, port: str = "fast", with_uv: bool = True
    ) -> tuple[list[Cost], list[Cost]]:
        ours, theirs = [], []
        for _ in range(runs):
            self.clear()
            ours.append(self.ours("libtorch", BUILD, *options, port=port))
            if with_uv:
                self.clear()
                theirs.append(self.uv(port))
        return ours, theirs

    def stored_bytes(self) -> int:
        return int(
            subprocess.run(
                ["du", "-sB1", self.work / "ours"], capture_output=True, check=True
            ).stdout.split()[0]
        )


def report(title: str, ours: list[Cost], theirs: list[Cost], other: str = "uv") -> None:
    print(f"\n{title}\n{'':14}{'wall':>10}{'CPU':>10}{'peak memory':>14}   wall of each run")
    for name, costs in (("provision", ours), (other, theirs)):
        wall, cpu, megabytes = median(costs)
        each = " ".join(f"{cost.wall:.1f}" for cost in costs) if wall > 1 else ""
        print(f"{name:14}{wall:8.3f} s{cpu:8.3f} s{megabytes:11.0f} MB   {each}")
    wall, cpu, memory = (a / b for a, b in zip(median(ours), median(theirs), strict=True))
    print(f"{'ratio':14}{wall:10.2f}{cpu:10.2f}{memory:14.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=lambda text: Path(text).absolute(), help="the work folder")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    options = parser.parse_args()
    cases, runs, plan = options.case or CASES, options.runs, make_site(options.work)
    os.chdir(options.work)
    with nginx(options.work) as ports:
        bench, uv_cold = Bench(options.work, plan, ports), None
        bench.ours("libtorch", BUILD, "--dry-run")  # So that Python has compiled its modules.
        if "cold" in cases:
            ours, uv_cold = bench.cold(runs)
            report("Full prefix, cold", ours, uv_cold)
        if "throttled" in cases:
            report("Full prefix, cold, at 10 MB/s per connection", *bench.cold(runs, port="slow"))
        if "lean" in cases:
            ours, theirs = bench.cold(runs, "--profile", "lean", with_uv=not uv_cold)
            report("Lean prefix, cold, beside uv's cold install", ours, uv_cold or theirs)
            bench.clear()
            downloaded = bench.downloaded_bytes("libtorch", BUILD, "--profile", "lean")
            print(f"{downloaded / 1e9:.3f} GB downloaded, and {bench.stored_bytes() / 1e9:.3f} GB on disk")
        if "build" in cases:
            ours, theirs = bench.cold(runs, "--profile", "build", with_uv=not uv_cold)
            report("Build profile, cold, beside uv's cold install", ours, uv_cold or theirs)
        if "cached" in cases or "second" in cases:
            bench.ours("libtorch", BUILD)
        if "cached" in cases:
            click = [sys.executable, "-c", "import click"]
            pairs = [
                (bench.ours("emit", "cflags", BUILD), measure(click, bench.environment)) for _ in range(60)
            ]
            report("emit cflags, cached", *map(list, zip(*pairs, strict=True)), other="import click")
        if "second" in cases:
            before, cost = bench.stored_bytes(), bench.ours("libtorch", SECOND_BUILD)
            print(f"\n{SECOND_BUILD} beside {BUILD} ({before / 1e9:.2f} GB)")
            print(f"{cost.wall:.1f} s, and {(bench.stored_bytes() - before) / 1e9:.2f} GB more on disk")
        bench.clear()


if __name__ == "__main__":
    main()
