"""The CI templates' shell steps, run as they are written."""

import os
import re
import shutil
from pathlib import Path

import pytest
import yaml

from support.archives import MAIN
from support.builds import script
from support.commands import REPOSITORY, cli, needs, prefix_of, run, run_bare
from support.elves import write

ACTION = REPOSITORY / "cache/github"


@pytest.fixture(autouse=True)
def build(environment, upstream):
    upstream.publish_build()


def read_github_file(path):
    return {
        name: value
        for name, _, value in re.findall(r"(?ms)^([\w-]+)<<(\S+)\n(.*?)\n\2$", Path(path).read_text())
    }


def run_action(temporary, ci_cache, **inputs):
    """As a runner does, with a folder for GitHub's cache. Returns the outputs and the job's new variables."""
    action = yaml.safe_load((ACTION / "action.yml").read_text())
    context = {
        f"inputs.{name}": inputs.get(name, entry["default"]) for name, entry in action["inputs"].items()
    }
    temporary.mkdir()
    files = {name: write(temporary / name, b"") for name in ("GITHUB_OUTPUT", "GITHUB_ENV", "GITHUB_PATH")}

    def filled(text):
        return re.sub(r"\$\{\{ (\S+) \}\}", lambda found: context[found[1]], text)

    for step in action["runs"]["steps"]:
        if "run" in step:
            assert "${{" not in step["run"]
            env = {name: filled(value) for name, value in step.get("env", {}).items()}
            env |= files | {"GITHUB_ACTION_PATH": ACTION, "RUNNER_TEMP": temporary}
            run("bash", "-e", "-c", step["run"], env=env, cwd=filled(step.get("working-directory", ".")))
            context |= {
                f"steps.{step.get('id')}.outputs.{name}": value
                for name, value in read_github_file(files["GITHUB_OUTPUT"]).items()
            }
            continue
        path, saved = filled(step["with"]["path"]), ci_cache / filled(step["with"]["key"])
        if "restore" in step["uses"]:
            context["steps.restore.outputs.cache-hit"] = str(saved.exists()).lower()
            if saved.exists():
                shutil.copytree(saved, path, symlinks=True, dirs_exist_ok=True)
        elif not saved.exists():
            shutil.copytree(path, saved, symlinks=True)
    return {name: filled(entry["value"]) for name, entry in action["outputs"].items()}, read_github_file(
        files["GITHUB_ENV"]
    )


def test_the_action_warms_saves_and_restores(tmp_path, cache, upstream):
    cli("lock", "--flavour", "cpu", "--flavour", "cu128")
    inputs = {"flavour": "cu128\n cpu", "locked": "true"}
    outputs, variables = run_action(tmp_path / "first", tmp_path / "saved", **inputs)
    assert (outputs["version"], outputs["flavour"], outputs["cache-hit"]) == ("2.9.1", "cu128", "false")
    assert outputs["prefix"] == variables["LIBTORCH"] == str(prefix_of("--flavour", "cu128", "--offline"))
    assert Path(variables["PKG_CONFIG_PATH"].split(":")[0], "libtorch.pc").exists()
    shutil.rmtree(cache)
    upstream.log.clear()
    assert run_action(tmp_path / "second", tmp_path / "saved", **inputs)[0] == outputs | {"cache-hit": "true"}
    assert prefix_of("--flavour", "cpu") and upstream.log == []


@pytest.mark.parametrize("name", ["torch", "flavour", "nvcc"])
def test_the_actions_inputs_never_become_code(tmp_path, name):
    with pytest.raises(AssertionError, match="error: "):
        run_action(tmp_path / "run", tmp_path / "saved", **{name: '"; touch ran; $(touch ran) `touch ran`'})
    assert not Path("ran").exists()


def test_the_gitlab_template():
    cli("lock", "2.9.1+cu128")
    job = yaml.safe_load((REPOSITORY / "cache/gitlab-ci.yml").read_text())[".libtorch"]
    env = {
        name: value.replace("$CI_PROJECT_DIR", str(Path.cwd())) for name, value in job["variables"].items()
    }
    # The environment that it makes has no network to install from, so its pip is one that notes its arguments.
    pip = f'#!/bin/sh\necho "$@" > installed; ln -s {shutil.which("provision")} .cache/provisioner/bin\n'
    script("python3", f"mkdir -p $3/bin && cp {write('pip', pip.encode())} $3/bin")
    lines = "\n".join([*job["before_script"], 'cat "$LIBTORCH/build-version"'])
    assert run("sh", "-e", "-c", lines, env=env | {"PROVISIONER": "$(touch ran)"}).stdout.endswith(
        "2.9.1+cu128\n"
    )
    assert Path("installed").read_text() == "install --quiet -- $(touch ran)\n" and not Path("ran").exists()
    assert list(Path(job["cache"]["paths"][0]).glob("prefixes/*/.ok"))


@needs("cmake", "make", "patchelf")
def test_the_dockerfile_warms_from_the_lock_alone_and_ships_a_bundle(tmp_path, upstream):
    cli("lock", "2.9.1+cu128")
    Path("main.cpp").write_text(MAIN)
    Path("CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.0...3.5)\nproject(m CXX)\nfind_package(Torch)\n"
        "add_executable(main main.cpp)\ntarget_link_libraries(main torch)"
    )
    text = (REPOSITORY / "cache/Dockerfile").read_text().replace("/opt/", f"{tmp_path}/image/")
    env, folder, stage = {"PROGRAM": "main"}, None, None
    for instruction, rest in re.findall(r"(?m)^([A-Z]+) (.*)", text):
        if instruction == "FROM":
            stage = rest.split()[-1]
            if stage == "build":
                assert os.listdir(folder) == ["libtorch.lock"]
                upstream.log.clear()
        elif stage == "tools":
            continue  # It installs from the network what this environment already has.
        elif instruction == "ENV":
            env |= dict(pair.split("=") for pair in rest.split())
        elif instruction == "WORKDIR":
            (folder := Path(rest)).mkdir(parents=True)
        elif instruction == "COPY":
            source, destination = rest.split()[-2:]
            run("cp", "-a", source, folder / destination)
        elif instruction == "RUN":
            run("sh", "-c", rest, env=env, cwd=folder)
    shutil.rmtree(env["LIBTORCH_HOME"])
    assert run_bare(tmp_path / "image/app/bin/main") == "42 cuda=1\n" and upstream.log == []


@needs("actionlint")
def test_actionlint_passes_the_workflows_and_the_actions_use():
    shutil.copytree(ACTION, "action")
    shutil.copytree(REPOSITORY / ".github", ".github")
    wheels = (REPOSITORY / "hooks/setuptools/.github/workflows/wheels.yml").read_text()
    Path(".github/workflows/wheels.yml").write_text(wheels)
    Path(".github/workflows/local.yml").write_text(re.sub(r"uses: your-org.*", "uses: ./action", wheels))
    assert run("actionlint").stdout == ""


def test_no_action_runs_on_a_retired_node():
    first_on_node_24 = {"checkout": 5, "setup-python": 6, "cache": 5, "upload-artifact": 6}
    files = run("git", "ls-files", "*.yml", cwd=REPOSITORY).stdout.split()
    used = re.findall(
        r"actions/([\w-]+)\S*@v(\d+)", "".join((REPOSITORY / file).read_text() for file in files)
    )
    assert used and [name for name, major in used if int(major) < first_on_node_24[name]] == []
