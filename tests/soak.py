"""Many runs on one cache, with random faults and kills, each followed by a clean run.

python tests/soak.py --runs 200 --seed 1
"""

import argparse
import collections
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support.builds import snapshot
from support.commands import IS_WINDOWS, STOPS, cli, isolate, prefix_of, start
from support.server import Upstream

REQUESTS = [
    (f"{version}+{flavour}", "--profile", profile)
    for version in ("2.9.0", "2.9.1")
    for flavour in ("cpu", "cu128")
    for profile in ("full", "build")
    if not IS_WINDOWS or (flavour, profile) == ("cu128", "full")  # It has no cuts, and one profile.
]
FAULTS = [
    lambda exchange, dice: vars(exchange).update(cut=dice.randint(0, len(exchange.body))),
    lambda exchange, dice: vars(exchange).update(cut=dice.randint(0, len(exchange.body)), stall=3),
    lambda exchange, dice: vars(exchange).update(piece=3, pause=0.1),
    lambda exchange, dice: exchange.answer(dice.choice((429, 500, 503)), retry_after=0),
    lambda exchange, dice: exchange.answer(200, b"<form>Log in</form>", content_type="text/html"),
    lambda exchange, dice: vars(exchange).update(body=exchange.body[::-1]),
    lambda exchange, dice: exchange.headers.update({"content-range": "bytes 1-2/3"}),
    lambda exchange, dice: exchange.headers.update(etag=f'"{dice.random()}"'),
]


def soak(runs, seed, folder):
    dice, upstream, tally = random.Random(seed), Upstream(), collections.Counter()
    isolate(os.environ, folder)
    os.environ.update(
        PROVISION_INDEX_URL=upstream.index, PROVISION_SOURCE="index", LIBTORCH_HOME=str(folder / "cache")
    )
    os.chdir(folder)
    for version in ("2.9.0", "2.9.1"):
        upstream.publish_build(version, padding=4_500_000, nvidia={"padding": 200_000})
    prefixes = (prefix_of(*request, "--cache-dir", "reference") for request in REQUESTS)
    reference = {prefix.name: snapshot(prefix) for prefix in prefixes}

    def check_published():
        for prefix in folder.glob("cache/provision-v1/prefixes/*"):
            tally["wrong prefixes"] += snapshot(prefix) != reference[prefix.name]

    def faults_at(rate):
        return lambda exchange: dice.random() < rate and dice.choice(FAULTS)(exchange, dice)

    for _ in range(runs):
        request = dice.choice(REQUESTS)
        if dice.random() < 0.7:
            cli("cache", "prune", "--max-size", "0", "--force")
        upstream.fault, upstream.ranges = faults_at(dice.choice((0, 0.05, 0.15))), dice.random() < 0.85
        upstream.log.clear()
        racers = [request, dice.choice(REQUESTS)][: dice.choice((1, 1, 2))]
        processes = [start("libtorch", *each, "--timeout", "0.5") for each in racers]
        if dice.random() < 0.5:
            # Counted in requests, not seconds, so that kills fall on every stage whatever the machine.
            requests, deadline = dice.randint(1, 45), time.monotonic() + 30
            while (
                len(upstream.log) < requests and processes[0].poll() is None and time.monotonic() < deadline
            ):
                time.sleep(0.002)
            time.sleep(dice.random() * 0.05)
            processes[0].send_signal(dice.choice(list(STOPS)))
        for process in processes:
            try:
                said = process.communicate(timeout=120)[1]
            except subprocess.TimeoutExpired:
                process.kill()
                said = process.communicate()[1]
                tally["hangs"] += 1
            if "Traceback" in said or "This is a bug" in said:
                tally["tracebacks"] += 1
                print(said, file=sys.stderr)
            tally[{0: "succeeded", 1: "ended in an error"}.get(process.returncode, "were stopped")] += 1
        check_published()
        upstream.fault, upstream.ranges = None, True
        tally["failed clean runs"] += cli("libtorch", *request, status=None).returncode != 0
        check_published()
    upstream.close()
    os.chdir(folder.parent)
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job passes on "ignore".
    with tempfile.TemporaryDirectory() as folder:
        tally = soak(options.runs, options.seed, Path(folder))
    endings, faults = (
        ("succeeded", "ended in an error", "were stopped"),
        ("wrong prefixes", "hangs", "tracebacks", "failed clean runs"),
    )
    print(
        f"{options.runs} rounds. Of their processes " + ", ".join(f"{tally[name]} {name}" for name in endings)
    )
    print(", ".join(f"{tally[name]} {name}" for name in faults))
    return any(tally[name] for name in faults)


if __name__ == "__main__":
    sys.exit(main())
