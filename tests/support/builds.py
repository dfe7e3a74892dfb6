"""Build and inspect small programs against a tiny prefix."""

import os
import time
from pathlib import Path

from support import dlls
from support.archives import MAIN
from support.commands import IS_WINDOWS, cli, prefix_of, run, run_bare
from support.elves import write


def build_main(*options, extra=(), name="main"):
    """With nothing but the emitted flags, through a shell, and with the linker dropping what it can."""
    Path("main.cpp").write_text(MAIN)
    flags = " ".join(cli("emit", kind, *options).stdout.strip() for kind in ("cflags", "ldflags"))
    run("sh", "-c", f'c++ main.cpp -o {name} -Wl,--as-needed {flags} "$@"', "sh", *extra)
    return Path(name).absolute()


def assert_runs(*options, cuda):
    if IS_WINDOWS:
        program = write("main.exe", dlls.main_program(cuda))
        run(program, env={"PATH": prefix_of(*options) / "lib"}, status=42 + cuda)
        return
    assert run_bare(build_main(*options)) == f"42 cuda={int(cuda)}\n"


def snapshot(folder):
    """Every file and link below a folder, with its content."""
    return {
        path.relative_to(folder).as_posix(): os.readlink(path) if path.is_symlink() else path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_symlink() or path.is_file()
    }


def leftovers(cache):
    root = cache / "provision-v1"
    return [path for name in ("downloads", "staging", "locks") for path in (root / name).glob("*")]


def script(name, text):
    """A program at the front of the PATH."""
    return write(Path(os.get_exec_path()[0], name), f"#!/bin/sh\n{text}\n".encode())


def have_gpus(driver, *capabilities):
    rows = "".join(f"NVIDIA Card, {capability}, {driver}\n" for capability in capabilities)
    uuids = "".join(f"GPU-{number}abc-def\n" for number in range(len(capabilities)))
    answers = f"case $1 in *=uuid) printf '{uuids}' ;; *) printf '{rows}' ;; esac"
    script("nvidia-smi", f"echo probed >> {Path('probes').absolute()}; {answers}")


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
