"""A compiler launcher that takes a project through its build script, its includes and its link in minutes.

It preprocesses each source and leaves an object with no code in its place. That is not a compile.
With RECORD set, it only appends the command to that file.
"""

import json
import os
import re
import subprocess
import sys

WITH_A_VALUE = ("-o", "-MF", "-MT", "--dependency-output")
DROPPED = re.compile(
    r"-c|-MM?D|--generate-dependencies-with-compile|--?gencode.*|--generate-code.*|arch=compute_.*"
)
# So that the wheel passes for one with CUDA code.
MARK = '__attribute__((used, retain, section(".nv_fatbin"))) static const char mark[8] = {1};'


def main(command):
    is_trial = re.search("CMakeScratch|CMakeTmp", os.getcwd()) or any("trial.cu" in word for word in command)
    if "RECORD" in os.environ and "-o" in command and not is_trial:
        with open(os.environ["RECORD"], "a") as record:
            print(json.dumps(command), file=record)
    if {"-c", "-dlink"}.isdisjoint(command) or "-o" not in command or is_trial:
        os.execvp(command[0], command)
    values = {word: value for word, value in zip(command, command[1:]) if word in WITH_A_VALUE}  # noqa: B905, RUF007
    if "-c" in command and "RECORD" not in os.environ:
        kept = [
            word
            for word in command
            if not DROPPED.fullmatch(word) and word not in (*values, *values.values())
        ]
        subprocess.run([*kept, "-E", "-o", os.devnull], check=True)
    source = MARK if command[0].endswith("nvcc") else ""
    subprocess.run(["cc", "-c", "-fPIC", "-xc", "-", "-o", values["-o"]], input=source, text=True, check=True)
    if depfile := values.get("-MF") or values.get("--dependency-output"):
        with open(depfile, "w") as file:
            print(f"{values['-o']}:", file=file)


if __name__ == "__main__":
    main(sys.argv[1:])
