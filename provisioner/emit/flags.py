"""How to compile and link against a prefix. Every hook is a rendering of this one value."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from provisioner import libraries
from provisioner.errors import ProvisionError
from provisioner.plan import Plan
from provisioner.store.facts import Facts


@dataclass(frozen=True)
class BuildFlags:
    plan: Plan
    prefix: Path
    profile: str
    cuda_home: Path | None
    cxx11_abi: bool
    cxx_standard: int
    include_dirs: tuple[Path, ...]
    defines: tuple[str, ...]
    # Torch's own libraries, by their -l names.
    torch_libraries: tuple[str, ...]
    # Linked even where no symbol is used, since the loader must find them through our rpath.
    kept_libraries: tuple[str, ...]
    # NVIDIA libraries that a program may call itself.
    cuda_libraries: tuple[str, ...]
    # The folder under site-packages in which pip puts each NVIDIA library, by its -l name.
    site_folders: dict[str, str]

    @property
    def library_dir(self) -> Path:
        return self.prefix / "lib"

    @property
    def stub_dir(self) -> Path:
        return self.prefix / "lib/stubs"

    @property
    def is_macos(self) -> bool:
        return self.plan.platform.startswith("macos")

    @property
    def can_run(self) -> bool:
        return self.profile == "full"

    def compile_args(self) -> list[str]:
        includes = (f"-I{folder}" for folder in self.include_dirs)
        return [f"-std=c++{self.cxx_standard}", *(f"-D{define}" for define in self.defines), *includes]

    def link_args(self) -> list[str]:
        refuse_to_link_stubs(self.profile)
        names = (*self.torch_libraries, *self.cuda_libraries)
        rpath = self.rpath_args([str(self.library_dir)])
        return [f"-L{self.library_dir}", *rpath, *self.keep_args(), *(f"-l{name}" for name in names)]

    def keep_args(self, names: tuple[str, ...] | None = None) -> list[str]:
        """One word, so that no build system can reorder it or drop a part as a duplicate."""
        if self.is_macos:
            return []
        kept = ",".join(f"-l{name}" for name in (self.kept_libraries if names is None else names))
        return [f"-Wl,--push-state,--no-as-needed,{kept},--pop-state"]

    def rpath_args(self, folders: list[str]) -> list[str]:
        # DT_RPATH, not DT_RUNPATH: it beats LD_LIBRARY_PATH, and serves what the libraries dlopen.
        args = [] if self.is_macos else ["-Wl,--disable-new-dtags"]
        for folder in dict.fromkeys(folders):
            if not self.is_macos:
                check_rpath(folder.removeprefix("$ORIGIN"))
            args += for_linker("-rpath", folder, joined=not self.is_macos)
        return args


def for_linker(option: str, path: str, *, joined: bool = True) -> list[str]:
    """-Wl splits at commas. --for-linker is -Xlinker in one word, which no tool drops as a duplicate."""
    if "," not in path:
        return [f"-Wl,{option},{path}"]
    return [f"--for-linker={option}={path}"] if joined else [f"--for-linker={option}", f"--for-linker={path}"]


def refuse_to_link_stubs(profile: str) -> None:
    if profile != "full":
        raise ProvisionError(
            "The build profile has link stubs, not libraries, so a program linked against it cannot run.",
            "Pass --profile full.",
        )


def check_rpath(folder: str) -> None:
    if found := re.search(r":|\$(ORIGIN|LIB|PLATFORM)(?![A-Za-z0-9_])|\$\{(ORIGIN|LIB|PLATFORM)\}", folder):
        verb = "splits an rpath at" if found[0] == ":" else "replaces"
        raise cannot_carry("An rpath", folder, f"the loader {verb} {found[0]!r}, and has no escape for it")


def cannot_carry(what: str, path: object, reason: str) -> ProvisionError:
    return ProvisionError(f"{what} cannot carry the path {path}: {reason}.", "Choose another --cache-dir.")


def build_flags(prefix: Path, facts: Facts, cuda_home: Path | None = None) -> BuildFlags:
    plan, stems = facts.plan, {libraries.stem(name) for name in facts.libraries}
    torch = tuple(name for name in libraries.TORCH if name in stems)
    includes = [prefix / "include", prefix / "include/torch/csrc/api/include"]
    if (prefix / "include/cccl").is_dir():  # CUDA 13 moved Thrust, CUB and libcu++ there.
        includes.append(prefix / "include/cccl")
    abi = [] if plan.platform.startswith("macos") else [f"_GLIBCXX_USE_CXX11_ABI={int(facts.cxx11_abi)}"]
    called = {
        libraries.stem(need)
        for name, library in facts.libraries.items()
        if libraries.is_torch(name)
        for need in library["needed"]
        if libraries.component_of_library(need)
    }
    offered = sorted((called | {"cudart"}) & stems) if plan.is_cuda else []
    return BuildFlags(
        plan,
        prefix,
        facts.profile,
        cuda_home,
        facts.cxx11_abi,
        facts.cxx_standard,
        tuple(includes),
        tuple(abi),
        torch,
        (*torch, *_shadowable(facts, torch)),
        tuple(offered),
        {libraries.stem(name): folder for name, folder in facts.site_folders.items()},
    )


def _shadowable(facts: Facts, roots: tuple[str, ...]) -> list[str]:
    """Libraries that one with a RUNPATH asks for. There LD_LIBRARY_PATH wins, unless they are loaded already."""
    by_stem = {libraries.stem(name): library for name, library in facts.libraries.items()}
    loaded, exposed = list(roots), set()
    for name in loaded:  # The list grows as it is walked.
        library = by_stem[name]
        needs = [libraries.stem(need) for need in library["needed"]]
        # cuDNN opens its parts with dlopen, and all of them rest on this one.
        for need in filter(by_stem.__contains__, [*needs, "cudnn_graph"] if name == "cudnn" else needs):
            if need not in loaded:
                loaded.append(need)
            if library["runpath"] and libraries.component_of_library(f"lib{need}.so"):
                exposed.add(need)
    return sorted(exposed)
