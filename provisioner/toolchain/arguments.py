"""Read nvcc's command line: every spelling of an option, and which words are meant for another tool."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

# nvcc adds these to every command line, where neither ninja nor a compiler cache sees them.
VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


def _table(text: str) -> dict[str, str]:
    """From each name in "short=long" to the short one."""
    return {name: entry.partition("=")[0] for entry in text.split() for name in entry.split("=")}


# The value follows "=", or is the next word. This lists them all, so that no value is taken for a file.
_WITH_A_VALUE = _table("""
    arch=gpu-architecture code=gpu-code gencode=generate-code rdc=relocatable-device-code
    Xcompiler=compiler-options Xlinker=linker-options Xarchive=archive-options Xptxas=ptxas-options
    Xnvlink=nvlink-options o=output-file odir=output-directory MF=dependency-output
    MT=dependency-target-name include=pre-include l=library L=library-path D=define-macro U=undefine-macro
    I=include-path isystem=system-include ccbin=compiler-bindir arbin=archiver-binary cudart cudadevrt
    ldir=libdevice-directory target-dir=target-directory opt-info=optimization-info O=optimize
    Ofc=Ofast-compile dopt ftemplate-backtrace-limit ftemplate-depth x std m=machine t=threads
    static-global-template-stub device-entity-has-hidden-visibility split-compile split-compile-extended
    fdevice-time-trace keep-dir time run-args idp=input-drive-prefix ddp=dependency-drive-prefix
    dp=drive-prefix e=entries maxrregcount ftz prec-div prec-sqrt fmad default-stream Werror diag-error
    diag-suppress diag-warn hls=host-linker-script brief-diag=brief-diagnostics jtd=jump-table-density
    device-stack-protector compress-mode frandom-seed sanitize qpp-config optf=options-file
""")
_SWITCHES = _table("""
    c=compile dc=device-c dw=device-w dlink=device-link dlto=dlink-time-opt=lto lib ptx cubin fatbin cuda
    optix-ir ltoir E=preprocess M=generate-dependencies MM=generate-nonsystem-dependencies dryrun
    MD=generate-dependencies-with-compile MMD=generate-nonsystem-dependencies-with-compile
    allow-unsupported-compiler keep=save-temps
""")


class Argument(NamedTuple):
    # The option's short name without its dash. None for an input file, and "" for an option that we do not know.
    option: str | None
    value: str
    words: tuple[str, ...]


class Arguments(tuple[Argument, ...]):
    @classmethod
    def parse(cls, args: Iterable[str]) -> Arguments:
        parsed, words = [], iter(args)
        for word in words:
            # Torch's helper without ninja lets a project write an option and its value as one word.
            found = re.fullmatch(r"\s*(--?([\w-]+))(?:(=|\s+(?=\S))(.*)|\s*)", word, re.DOTALL)
            spelling, name, joint, value = found.groups("") if found else ("", "", "", "")
            if name in _WITH_A_VALUE or re.fullmatch(r"X[a-z]+", name):
                option = _WITH_A_VALUE.get(name, name)
                following = () if joint else tuple(each for each in [next(words, None)] if each is not None)
                own = (spelling, value.strip()) if joint.isspace() else (word, *following)
                parsed.append(Argument(option, own[1] if len(own) > 1 else value, own))
            elif name in _SWITCHES:
                parsed.append(Argument(_SWITCHES[name], "", (word,)))
            elif joined := re.fullmatch(r"-([ILDUl]|[Otm](?=\d))(.+)", word, re.DOTALL):
                parsed.append(Argument(joined[1], joined[2], (word,)))
            else:
                parsed.append(Argument("" if word.startswith("-") else None, word, (word,)))
        return cls(parsed)

    @property
    def words(self) -> list[str]:
        return [word for argument in self for word in argument.words]

    def only(self, *options: str | None) -> Arguments:
        return Arguments(argument for argument in self if argument.option in options)

    def without(self, *options: str | None) -> Arguments:
        return Arguments(argument for argument in self if argument.option not in options)

    def values(self, *options: str | None) -> list[str]:
        return [argument.value for argument in self.only(*options)]

    @property
    def makes_objects(self) -> bool:
        return bool(self.only("c", "dc", "dw"))

    @property
    def links(self) -> bool:
        """With no other phase named, nvcc links its inputs, and their device code with them."""
        others = self.only("c", "dc", "dw", "lib", "E", "M", "MM", "cuda", "fatbin")
        return bool(self.only("dlink") or (self.only(None) and not others and not self.is_for_one_gpu))

    @property
    def is_for_one_gpu(self) -> bool:
        """It writes a file for a single architecture, which the project then loads by its own means."""
        return bool(self.only("ptx", "cubin", "optix-ir", "ltoir"))

    @property
    def is_relocatable(self) -> bool:
        """Whether its objects need a device link."""
        return bool(self.only("dc", "dlto")) or self.values("rdc")[-1:] == ["true"]


def as_nvcc_reads(args: Iterable[str]) -> Arguments:
    before, after = (os.environ.get(name, "").split() for name in VARIABLES)
    return Arguments.parse([*before, *args, *after])
