"""Answer a build's questions. Every decision about torch and compilers is taken here."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import ninja

from provisioner import flow
from provisioner.emit.hooks import hook_tree
from provisioner.errors import ProvisionError, explaining_os_errors
from provisioner.extension import project
from provisioner.extension.choice import choose, settings_of
from provisioner.extension.spec import BuildSpec, Chosen, Question
from provisioner.model.plan import Plan
from provisioner.report import Reporter
from provisioner.resolve.query import Choice
from provisioner.store.cache import Cache, in_use
from provisioner.system.variables import become
from provisioner.toolchain import architectures, compilers, launcher, variables
from provisioner.toolchain.nvcc import Nvcc, users_nvcc, write_version_only


class Preparation(ExitStack):
    """It keeps `prune` away from the trees that it has given out, until it is closed or the process ends."""

    def __init__(
        self,
        reporter: Reporter,
        workspace: Path | None = None,
        sites: list[str] | None = None,
        origin: str | None = None,
    ) -> None:
        """`provision wheel` gives a folder, the packages of its --python, and where its version came from."""
        super().__init__()
        self._reporter, self._workspace, self._sites, self._origin = reporter, workspace, sites, origin

    def answer(self, spec: BuildSpec, question: Question) -> tuple[BuildSpec, dict[str, str]]:
        """With the variables that the build has from now on. It is worked out in the build's folder and variables."""
        folder, environment = os.getcwd(), dict(os.environ)
        try:
            os.chdir(question.folder)
            become(question.variables)
            with explaining_os_errors():
                chosen = spec.chosen or choose(
                    spec.stage, question.compiles_cuda, self._sites, self._origin, flow.choose, self._reporter
                )
                return self._meet(question, replace(spec, chosen=chosen), chosen), dict(os.environ)
        finally:
            become(environment)
            os.chdir(folder)

    def _meet(self, question: Question, spec: BuildSpec, chosen: Chosen) -> BuildSpec:
        need = question.need
        if need == "choice":
            return spec
        if need == "devices":  # The GPUs that the build is for, which need not be in this machine.
            return replace(spec, devices=architectures.devices(chosen.arch) if chosen.flavour.is_cuda else [])
        if spec.stage != "build":
            return self._for_describing(spec, chosen, wants_nvcc=need != "tools")
        if not spec.prefix:
            spec = self._with_libtorch(spec, chosen)
        if need == "tools" and not spec.has_tools:  # The variables of CMake, make and torch's own helper.
            return self._with_tools(replace(spec, has_tools=True), chosen, question.site_packages)
        if need == "cmake":
            return self._with_cmake_package(spec)
        if need in ("headers", "nvcc", "architectures") and not (spec.nvcc and spec.unmodified):
            # For headers alone, an nvcc is optional.
            spec = self._with_nvcc(spec, chosen, required=need != "headers")
        if need == "architectures" and spec.nvcc:
            return replace(
                spec, architectures=list(architectures.wanted(chosen.arch, spec.nvcc, chosen.supported))
            )
        return spec

    def _for_describing(self, spec: BuildSpec, chosen: Chosen, *, wants_nvcc: bool) -> BuildSpec:
        """No compiler is downloaded, yet many a setup.py asks nvcc for its version even then."""
        if chosen.flavour.is_cuda and not spec.cuda_home:
            os.environ.setdefault("FORCE_CUDA", "1")
            if wants_nvcc or project.cuda_sources(Path.cwd()) or project.looks_for_nvcc(Path(chosen.folder)):
                home = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="provision-")))
                write_version_only(home, chosen.flavour)
                variables.apply({"CUDA_HOME": str(home), "PATH": str(home / "bin")})
                return replace(spec, cuda_home=str(home))
        return spec

    def _with_libtorch(self, spec: BuildSpec, chosen: Chosen) -> BuildSpec:
        outcome = self._obtain(chosen, nvcc=False)
        spec = self._with_fit_compiler(spec, chosen, outcome, None)
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        return replace(spec, prefix=str(outcome.flags.prefix), ninja=program)

    def _with_nvcc(self, spec: BuildSpec, chosen: Chosen, *, required: bool) -> BuildSpec:
        flavour = chosen.flavour
        nvcc, why_not = (None, "the settings ask for it") if settings_of(chosen).nvcc else users_nvcc(flavour)
        if not required and not spec.unmodified:  # Only a project for torch's helper counts on a toolkit.
            return replace(spec, nvcc=nvcc)
        try:
            outcome = self._obtain(chosen, nvcc=nvcc is None)
            if nvcc:
                self._reporter.note(f"using nvcc {nvcc.release} from {nvcc.home}, which matches {flavour}")
            elif home := outcome.flags.cuda_home:
                self._reporter.note(f"using our nvcc for {flavour}, because {why_not}")
                nvcc = Nvcc.at(home / "bin/nvcc", home)
        except ProvisionError as error:
            if required:
                raise
            self._reporter.warn(f"the build goes on without nvcc. {error.cause}")
        if nvcc is None:
            return spec
        spec = self._with_fit_compiler(spec, chosen, outcome, nvcc.program)
        spec = replace(spec, nvcc=nvcc, host_gpus=architectures.host_gpus())
        return self._with_cuda_home(spec, chosen, nvcc) if spec.has_tools else spec

    def _with_cuda_home(self, spec: BuildSpec, chosen: Chosen, nvcc: Nvcc) -> BuildSpec:
        home, wanted = nvcc.home, []
        if chosen.arch or spec.real_torch:  # With no list and no GPU, torch's helper fails.
            wanted = architectures.wanted(chosen.arch, nvcc, chosen.supported)
        if self._workspace:
            # The script runs nvcc's launcher, since only there can a compiler cache be made sound.
            spec = replace(
                spec, nvcc_launcher=[] if "PYTORCH_NVCC" in os.environ else compilers.nvcc_launcher()
            )
            os.environ["CMAKE_CUDA_COMPILER_LAUNCHER"] = ""
            command = launcher.in_front(
                spec.nvcc_launcher or [], wanted if chosen.arch else [], spec.host_gpus, spec.line
            )
            home = launcher.wrapped_toolkit(nvcc, self._workspace / "cuda", command)
        variables.expose_toolkit(home, wanted, to_cmake=bool(chosen.arch))
        return replace(spec, cuda_home=str(home))

    def _with_tools(self, spec: BuildSpec, chosen: Chosen, site: str) -> BuildSpec:
        folder = Path(chosen.folder)
        if chosen.flavour.is_cuda:
            os.environ.setdefault("FORCE_CUDA", "1")  # How many projects are told to build without a GPU.
            has_kernels = bool(project.cuda_sources(folder))
            if has_kernels or spec.nvcc or spec.real_torch or project.looks_for_nvcc(folder):
                spec = self._with_nvcc(spec, chosen, required=has_kernels)
        if spec.real_torch or project.runs_cmake(folder):  # pybind11 and others bring their CMake files.
            variables.apply({"CMAKE_PREFIX_PATH": site})
        if spec.real_torch and self._workspace:
            variables.for_torchs_helper(Path(spec.real_torch), spec.flags, self._workspace)
        elif project.runs_cmake(folder):
            spec = self._with_cmake_package(spec)
            variables.for_cmake(str(spec.cmake_prefix), spec.flags)
        return spec

    def _with_cmake_package(self, spec: BuildSpec) -> BuildSpec:
        """Our TorchConfig.cmake, which turns CUDA on if the build has a toolkit."""
        flags = replace(spec.flags, cuda_home=Path(spec.cuda_home) if spec.cuda_home else None)
        return replace(
            spec, cmake_prefix=str(hook_tree(flags, Cache(flags.prefix.parents[2]), self._reporter))
        )

    def _obtain(self, chosen: Chosen, *, nvcc: bool) -> flow.Outcome:
        choice = Choice(Plan.from_json(chosen.plan), "the build") if chosen.plan else None
        outcome = flow.obtain(replace(settings_of(chosen), nvcc=nvcc), self._reporter, choice)
        for tree in filter(None, (outcome.flags.prefix, outcome.flags.cuda_home)):
            self.enter_context(in_use(tree))
        return outcome

    def _with_fit_compiler(
        self, spec: BuildSpec, chosen: Chosen, outcome: flow.Outcome, nvcc: Path | None
    ) -> BuildSpec:
        """Through the usual variables, so that whatever setup.py starts compiles with the same one."""
        settings = replace(settings_of(chosen), nvcc=False)
        if spec.gcc_home or not (
            home := flow.with_fit_compiler(settings, outcome, nvcc, self._reporter).flags.gcc_home
        ):
            return spec
        self.enter_context(in_use(home))
        variables.apply(variables.compiler_variables(home))
        return replace(spec, gcc_home=str(home))
