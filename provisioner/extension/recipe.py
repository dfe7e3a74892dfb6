"""The commands that turn one extension's sources into its shared library."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from provisioner import libraries
from provisioner.emit.flags import BuildFlags
from provisioner.emit.linkers import is_anchored
from provisioner.extension import architectures, compilers, gencode
from provisioner.extension.aliases import Aliases, placeholder
from provisioner.extension.context import reporter
from provisioner.extension.ninja import Step
from provisioner.extension.nvcc import Nvcc, check_host
from provisioner.model.plan import short_hash

NVCC_ARGS = (
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
    "--expt-relaxed-constexpr",
)


def is_cuda_source(source: object) -> bool:
    return str(source).endswith((".cu", ".cuh"))


@dataclass(frozen=True)
class Module:
    """An extension as its project describes it."""

    name: str
    sources: list[str]
    uses_cuda: bool
    limited_api: bool
    preprocessor_args: list[str]
    # By "cxx", "nvcc" and "nvcc_dlink".
    compile_args: dict[str, list[str]]
    depends: list[str] = field(default_factory=list)
    objects: list[str] = field(default_factory=list)
    library_dirs: list[str] = field(default_factory=list)
    libraries: list[str] = field(default_factory=list)
    rpaths: list[str] = field(default_factory=list)
    link_args: list[str] = field(default_factory=list)

    @property
    def has_kernels(self) -> bool:
        return any(map(is_cuda_source, self.sources))


@dataclass(frozen=True)
class Recipe:
    flags: BuildFlags
    folder: Path
    nvcc: Nvcc | None
    arch: str | None
    debug: bool
    # Where pip's torch is, for a library that stays in the source tree and cannot reach it by $ORIGIN.
    torch_site: Path | None
    # Torch's helper gives .c files to the C++ compiler, unless it is told not to use ninja.
    keeps_c: bool

    def output(self, module: Module) -> str:
        return str(self.folder / module.name / "module.so")

    def steps(self, module: Module) -> list[Step]:
        (self.folder / module.name).mkdir(parents=True, exist_ok=True)
        nvcc_command = self._nvcc_command(module) if module.has_kernels else []
        steps = [self._compile(module, source, nvcc_command) for source in dict.fromkeys(module.sources)]
        objects = [step.output for step in steps]
        if nvcc_command and (args := module.compile_args.get("nvcc_dlink")):
            output = str(self.folder / module.name / "device-link.o")
            folders = (f"-L{folder}" for folder in module.library_dirs)
            shared = [arg for arg in nvcc_command if not arg.startswith(("-dc", "--device-c", "-rdc"))]
            if not self._has_libnvvm and not re.search(r"-dlto|lto_\d", " ".join(nvcc_command)):
                args = [arg for arg in args if arg != "-dlto"]  # It needs that even with nothing to optimise.
            if self.arch:  # The objects' architectures are among the shared arguments.
                args = gencode.split(args).others
            steps.append(Step([*shared, "-dlink", *objects, *folders, *args, "-o", output], output, objects))
            objects = [*objects, output]
        return [*steps, self._link(module, [*objects, *module.objects])]

    def _compile(self, module: Module, source: str, nvcc_command: list[str]) -> Step:
        source = self._aliases.stable(source)
        output = str(self.folder / module.name / f"{Path(source).stem}-{short_hash(source)[:6]}.o")
        is_nvcc, users = is_cuda_source(source), module.compile_args["cxx"]
        given = source
        if is_nvcc:
            launcher = [] if compilers.words_of("PYTORCH_NVCC") else compilers.nvcc_launcher()
            command = [*launcher, *nvcc_command, *(["-x", "cu"] if source.endswith(".cuh") else [])]
            if any(os.path.basename(word) == "sccache" for word in command[:2]):
                command += ["-include", source]
                given = str(placeholder(module.name, source))
        else:
            is_c = source.endswith(".c") and self.keeps_c
            launcher, program = compilers.compiler("CC" if is_c else "CXX")
            from_environment = compilers.words_of("CPPFLAGS", "CFLAGS", *(() if is_c else ("CXXFLAGS",)))
            command = [*launcher, *program, "-fPIC", "-fwrapv", *self._optimising, *self._common(module)]
            standard, args = self._standard(self._aliases.in_args([*from_environment, *users]))
            command += [] if self.debug else ["-DNDEBUG"]  # As Python's own flags do.
            command += args if is_c else [*args, standard]
        command += ["-MMD", "-MF", f"{output}.d", "-c", given, "-o", output]
        return Step(
            command, output, [source, *module.depends, str(self._aliases.stamp)], f"{output}.d", is_nvcc
        )

    def _nvcc_command(self, module: Module) -> list[str]:
        assert self.nvcc
        standard, users = self._standard(self._aliases.in_args(module.compile_args["nvcc"]))
        program = self.nvcc.program
        if program.is_relative_to(self.nvcc.home):
            program = self._cuda_home / program.relative_to(self.nvcc.home)
        command = [*(compilers.words_of("PYTORCH_NVCC") or [str(program)]), standard]
        if not any(arg.startswith(("-ccbin", "--compiler-bindir")) for arg in users):
            command += ["-ccbin", compilers.nvcc_host_compiler()]
        has_own = bool(gencode.split(users).choosing)
        users = architectures.with_architectures(users, self.flags.plan, self.nvcc, self.arch)
        oldest = [] if has_own else gencode.as_args(gencode.split(users).named[:1])
        check_host(self.nvcc, [*command, *oldest, *_host_choices(users)], self.folder)
        optimising = [] if any(re.match(r"-O\d", arg) for arg in users) else self._optimising
        common = self._common(module, for_nvcc=True)
        return [*command, "-Xcompiler", "-fPIC", *NVCC_ARGS, *optimising, *common, *users]

    def _common(self, module: Module, *, for_nvcc: bool = False) -> list[str]:
        defines = [*self.flags.defines, "TORCH_API_INCLUDE_EXTENSION_H"]
        defines.append(f"TORCH_EXTENSION_NAME={module.name.rpartition('.')[2]}")
        defines += ["PROVISION_WITH_CUDA"] if module.uses_cuda else []
        args = [*(f"-D{define}" for define in defines), *self._aliases.in_args(module.preprocessor_args)]
        # As system folders, ours come after nvcc's own, whose crt/ headers must match that nvcc.
        prefix = self._aliases.link("libtorch", self.flags.prefix)
        folders = [prefix / folder.relative_to(self.flags.prefix) for folder in self.flags.include_dirs]
        if module.uses_cuda:
            # /usr/include must keep its place behind the C++ library's folders.
            if self.nvcc and self.nvcc.home != Path("/usr"):
                own = self._cuda_home / "include"
                if for_nvcc and (own / "cuda_runtime.h").exists():  # nvcc would name it by its real path.
                    args.append(f"-I{own}")
                    folders.insert(0, own / "cccl")
                else:
                    folders += [own, own / "cccl"]
            folders += _named_in("CUDA_INC_PATH")
            folders += [home / "include" for home in _named_in("CUDNN_HOME") or _named_in("CUDNN_PATH")]
        # As a variable, CPATH would come before ours, and it may hold another torch's headers.
        folders += [folder for folder in _named_in("CPATH") if folder != Path("/usr/include")]
        return [*args, *(word for folder in folders if folder.is_dir() for word in ("-isystem", str(folder)))]

    @cached_property
    def _aliases(self) -> Aliases:
        return Aliases(self.folder.parent)

    @property
    def _has_libnvvm(self) -> bool:
        return bool(self.nvcc and any(self.nvcc.home.glob("nvvm/lib64/libnvvm.so*")))

    @property
    def _cuda_home(self) -> Path:
        assert self.nvcc
        return self._aliases.link(f"cuda{self.nvcc.release}", self.nvcc.home)

    @property
    def _optimising(self) -> list[str]:
        return ["-g", "-O0"] if self.debug else ["-O3"]

    def _standard(self, args: list[str]) -> tuple[str, list[str]]:
        """The project's C++ standard, unless torch's headers need a newer one; and the other arguments."""
        text = re.sub(r"(^|\0)(--?std)\0", r"\1\2=", "\0".join(args))
        text = re.sub(r"(-Xcompiler|--compiler-options)[\0=](--?std=)", r"\2", text)
        joined = text.split("\0") if args else []
        stated = [found for arg in joined if (found := re.fullmatch(r"--?std=(c|gnu)\+\+(\w\w)", arg))]
        others = [arg for arg in joined if arg not in {found[0] for found in stated}]
        needed = max(self.flags.cxx_standard, 17)
        dialect, year = stated[-1].groups() if stated else ("c", str(needed))
        number = int(year) if year.isdigit() else {"1z": 17, "2a": 20, "2b": 23, "2c": 26}.get(year, 14)
        return f"-std={dialect}++{year if needed <= number < 90 else needed}", others

    def _link(self, module: Module, objects: list[str]) -> Step:
        flags, output = self.flags, self.output(module)
        ours = [name for name in flags.torch_libraries if module.uses_cuda or "cuda" not in name]
        ours += ["cudart"] if module.uses_cuda else []
        if flags.plan.platform.system.is_gnu:
            ours += flags.kept_libraries if flags.can_run else () if module.limited_api else ("torch_python",)
        extra = [*compilers.words_of("LDFLAGS"), *module.link_args]
        if not flags.plan.is_cuda:
            extra = [arg for arg in extra if not (arg.startswith("-l") and _is_cudas(arg[2:]))]
        theirs = [
            name
            for name in module.libraries
            if name not in (*ours, "torch_python") and (flags.plan.is_cuda or not _is_cudas(name))
        ]
        # An empty stub defines no symbol, so --as-needed would drop it.
        named = [*theirs, *(arg[2:] for arg in (*objects, *extra) if arg.startswith("-l"))]
        kept = list(
            dict.fromkeys((*ours, *(name for name in named if name == "cuda" or name in flags.site_folders)))
        )

        folders: list[Path | str] = [flags.library_dir, flags.stub_dir, *module.library_dirs]
        folders += [self.nvcc.home / "lib64", self.nvcc.home / "lib"] if self.nvcc else []
        cudnn = (_named_in("CUDNN_HOME") or _named_in("CUDNN_PATH")) if module.uses_cuda else []
        folders += [home / name for home in cudnn for name in ("lib64", "lib")]
        command = [*compilers.compiler("CXX").command, *flags.linker.module_args, *objects, "-o", output]
        command += [f"-L{folder}" for folder in folders if os.path.isdir(folder)]
        command += flags.linker.keep_args(kept) or [f"-l{name}" for name in ours]
        command += [f"-l{name}" for name in theirs]
        command += flags.linker.rpath_args(self._rpaths(module, kept))
        extra, asked = _split_rpaths(extra)
        for folder in filter(self._may_be_rpath, ":".join([*module.rpaths, *asked]).split(":")):
            command += flags.linker.with_path("-rpath", folder)
        command += extra
        return Step(command, output, [path for path in objects if not path.startswith("-")])

    def _rpaths(self, module: Module, linked: list[str]) -> list[str]:
        flags = self.flags
        if flags.can_run:
            return [str(flags.library_dir)]
        inside = ["torch/lib", *(flags.site_folders[name] for name in linked if name in flags.site_folders)]
        site = flags.linker.origin + "/.." * module.name.count(".")
        return [f"{root}/{folder}" for root in (site, self.torch_site) if root for folder in inside]

    def _may_be_rpath(self, text: str) -> bool:
        """Through an rpath into the cache, the loader or auditwheel would take a stub for the library."""
        if not is_anchored(text):
            if text:
                reporter.warn(
                    f"the rpath {text!r} is left out, as it depends on the current folder. Use $ORIGIN."
                )
            return False
        cache = self.flags.prefix.parents[1]
        is_stubs = str(self.flags.stub_dir) in text
        return str(cache) not in text or (
            self.flags.can_run and str(self.flags.prefix) in text and not is_stubs
        )


def _named_in(variable: str) -> list[Path]:
    return [Path(folder) for folder in os.environ.get(variable, "").split(os.pathsep) if folder]


def _split_rpaths(args: list[str]) -> tuple[list[str], list[str]]:
    """The arguments without their rpaths, and those."""
    text = re.sub(r"\0-Xlinker\0", "\0-Wl,", "".join(f"\0{arg}" for arg in args))
    pattern = re.compile(r",(?:--?rpath|-R)(?:[=,]|\0-Wl,)([^,\0]*)")
    return [arg for arg in pattern.sub("", text).split("\0")[1:] if arg != "-Wl"], pattern.findall(text)


def _is_cudas(library: str) -> bool:
    return library in ("cuda", "torch_cuda", "c10_cuda") or bool(
        libraries.component_of_library(f"lib{library}.so")
    )


def _host_choices(args: list[str]) -> list[str]:
    """Those of the project's nvcc arguments that decide whether the host compiler is accepted."""
    chosen = []
    for before, arg in zip(["", *args], args, strict=False):
        is_option = re.match(r"-ccbin|--compiler-bindir|--?allow-unsupported-compiler", arg)
        if is_option or before in ("-ccbin", "--compiler-bindir"):
            chosen.append(arg)
    return chosen
