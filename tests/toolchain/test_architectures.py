"""Architectures, in lists and on nvcc's command line."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from provisioner.errors import UsageError
from provisioner.model.architecture import Architecture
from provisioner.settings.architectures import parse_list
from provisioner.toolchain import gencode

THREE = [word for n in (75, 80, 90) for word in ("-gencode", f"arch=compute_{n},code=sm_{n}")]


@pytest.mark.parametrize(
    ("given", "arch", "expected", "words"),
    [
        (" ".join(THREE), "8.6", "sm_86", "replaces the project's own architectures: 7.5, 8.0, 9.0"),
        ("-arch sm_70 -code sm_70,compute_70", "8.6+PTX", "sm_86 compute_86", "7.0"),
        ("--generate-code=arch=compute_80,code=[sm_80,compute_80]", "8.6,9.0", "sm_86 sm_90", "8.0"),
        ("--gpu-architecture=all-major", "8.6", "sm_86", "all-major"),
        ("-gencode=arch=compute_80,code=lto_80", "8.6", "lto_86", "8.0"),
        ("-gencode=arch=compute_90a,code=sm_90a", "8.6", "sm_90a", "only for 9.0a"),
        ("-gencode=arch=compute_90a,code=sm_90a -arch=sm_100f", "8.6,9.0", "sm_90a", "9.0a, 10.0f"),
        ("-gencode=arch=compute_90a,code=sm_90a -arch=sm_80", "8.6,9.0", "sm_86 sm_90a", "8.0, 9.0a"),
        (
            "-gencode=arch=compute_90a,code=sm_90a -arch=sm_80",
            "8.6,9.0+PTX",
            "sm_86 sm_90a compute_90",
            "9.0a",
        ),
        ("-arch=sm_90a -arch=sm_100f", "9.0,10.3", "sm_90a sm_100f", ""),
        ("-arch=sm_80 -arch=sm_100f", "10.3,12.0", "sm_100f sm_120", "8.0, 10.0f"),
        ("-arch=sm_86", "8.6", "sm_86", ""),
        ("", "8.6", "sm_86", ""),
    ],
)
def test_arch_replaces_every_spelling_but_keeps_feature_architectures(given, arch, expected, words):
    others = ["-O3", "-Xptxas", "-arch=sm_52", "-DSM=sm_60", "-code-ish"]
    args, message = gencode.replace([*others[:1], *given.split(), *others[1:]], parse_list(arch))
    assert args[-len(others) :] == others
    assert [arg.partition(",code=")[2] for arg in args[: -len(others)]] == expected.split()
    assert words in message and bool(message) == bool(words)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("-dlto -arch=sm_80 -c k.cu", "{gencode}lto_86 -c k.cu -rdc=true"),
        ("-rdc true --dlink-time-opt -arch sm_80", "{gencode}lto_86 -rdc true"),
        ("-dc -gencode arch=compute_80,code=[sm_80,lto_80] k.cu", "{gencode}lto_86 {gencode}sm_86 -dc k.cu"),
        ("-dlink -dlto -arch=sm_80 k.o", "{gencode}sm_86 -dlink -dlto k.o"),
        ("-shared -dlto -arch=sm_80 k.cu", "-arch=sm_86 -shared -dlto k.cu"),
        ("-Xcompiler -dlto -o -arch -MT k.cu k.o", "{gencode}sm_86 -Xcompiler -dlto -o -arch -MT k.cu k.o"),
    ],
)
def test_link_time_optimisation_is_spelled_as_each_phase_takes_it(given, expected):
    args, _ = gencode.replace(given.split(), parse_list("8.6"))
    assert args == expected.format(gencode="-gencode=arch=compute_86,code=").split()


def test_rubin_is_what_torch_takes_it_for():
    assert parse_list("Rubin") == parse_list("10.7+PTX")


@given(
    st.lists(st.tuples(st.integers(30, 129), st.sampled_from(["", "a"]), st.booleans()), max_size=4),
    st.sampled_from([";", " ", ", "]),
)
def test_an_architecture_list_reads_back(items, separator):
    text = separator.join(
        f"{number // 10}.{number % 10}{suffix}{'+PTX' * ptx}" for number, suffix, ptx in items
    )
    assert parse_list(text) == [Architecture(*item) for item in items]


def test_a_mistyped_architecture_gets_the_nearest_name():
    with pytest.raises(UsageError, match="Did you mean ampere"):
        parse_list("Amper")
