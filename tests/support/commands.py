"""Run real processes, and fail with all that they said."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
PROVISION = [sys.executable, "-m", "provisioner"]
MACHINE = os.uname().machine
PLATFORM = f"linux-{MACHINE}"

_INHERITED_SETTINGS = re.compile(
    r"(?i)(PIP|UV|PROVISION(?!_TEST)|LIBTORCH|CUDA|TORCH|NIX_BUILD).*|.*_proxy|NETRC|LD_LIBRARY_PATH|MAX_JOBS|PYTHONPATH"
)


def isolate(environment, home, *, keep_network=False):
    """Take this machine's pip, uv and CUDA settings out of an environment."""
    for name in list(environment):
        is_network = name.lower().endswith("_proxy") or name == "PIP_CERT"
        if _INHERITED_SETTINGS.fullmatch(name) and not (keep_network and is_network):
            del environment[name]
    environment.update(
        PIP_CONFIG_FILE=os.devnull,
        PIP_DISABLE_PIP_VERSION_CHECK="1",
        UV_NO_CONFIG="1",
        UV_NATIVE_TLS="1",
        NETRC=str(home / "netrc"),
        PATH=f"{Path(sys.executable).parent}:{environment['PATH']}",
    )


def run(*command, status=0, env=None, timeout=1800, **options):
    """`env` adds to the environment; a value of None removes a variable."""
    merged = {name: str(value) for name, value in {**os.environ, **(env or {})}.items() if value is not None}
    result = subprocess.run(
        list(map(str, command)),
        env=merged,
        capture_output=True,
        text=True,
        errors="surrogateescape",
        timeout=timeout,
        **options,
    )
    if status is not None:
        assert result.returncode == status, f"{command}\n{result.stdout[-6000:]}\n{result.stderr[-9000:]}"
    return result


def provision(*arguments, **options):
    result = run(*PROVISION, *arguments, **options)
    if "-v" not in arguments:
        assert "Traceback" not in result.stderr, result.stderr
    assert "This is a bug" not in result.stderr, result.stderr
    return result


def start(*arguments, env=None, **options):
    return subprocess.Popen(
        [*PROVISION, *map(str, arguments)],
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def prefix_of(*arguments, **options):
    return Path(provision("libtorch", *arguments, **options).stdout.removesuffix("\n"))


def json_of(*arguments, **options):
    return json.loads(provision(*arguments, "--json", **options).stdout)


def error_of(*arguments, status=1, **options):
    result = provision(*arguments, status=status, **options)
    assert result.stdout == ""
    return result.stderr


def run_bare(program, *arguments, **variables):
    """Run under `env -i`."""
    return run(
        "env", "-i", *(f"{name}={value}" for name, value in variables.items()), program, *arguments
    ).stdout


def needs(*programs):
    missing = [
        program
        for program in programs
        if not shutil.which(program, path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    ]
    return pytest.mark.skipif(bool(missing), reason=f"{', '.join(missing)} is not installed")


def dynamic_section(path):
    return run("readelf", "--dynamic", "--wide", path).stdout
