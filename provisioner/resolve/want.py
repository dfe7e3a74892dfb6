"""A request with the host's facts filled in, and the answers to it that need no network."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from provisioner.errors import Unavailable
from provisioner.plan import Plan, release_numbers, short_hash
from provisioner.resolve.host import Graphics, host_graphics, host_platform
from provisioner.resolve.releases import why_unusable
from provisioner.settings import values
from provisioner.settings.model import Settings
from provisioner.urls import file_name, is_local, local_path, without_login


@dataclass(frozen=True)
class Choice:
    plan: Plan
    # Where the answer came from, in words that follow "from".
    source: str
    reasons: tuple[str, ...] = field(default=())


class Want:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.specifier = settings.torch
        self.platform = settings.platform or host_platform()
        self.cuda_required = (settings.cuda_required or settings.nvcc) and self.platform.startswith("linux")

    def __str__(self) -> str:
        version = self.specifier.removeprefix("==").removesuffix(".*")
        flavour = "" if self.settings.flavour == "auto" else self.settings.flavour
        return " ".join(filter(None, ("torch", version, flavour, "for", self.platform)))

    @cached_property
    def graphics(self) -> Graphics:
        is_this_host = self.platform == f"{os.uname().sysname.lower()}-{os.uname().machine}"
        return host_graphics() if is_this_host else Graphics()

    @cached_property
    def flavour(self) -> str:
        """Still "auto" only where some CUDA flavour is yet to be chosen."""
        if self.settings.flavour == "auto" and not self.cuda_required and not self.graphics.gpus:
            return "cpu"
        return self.settings.flavour

    @property
    def key(self) -> str:
        """The same for the same request, whatever the profile. It holds no credential."""
        settings = self.settings
        places = (settings.archive, settings.index_url, settings.pytorch_url, *(settings.find_links or ()))
        parts: list[object] = [self.specifier, settings.flavour if settings.archive else self.flavour]
        parts += [self.platform, settings.source, [place and without_login(place) for place in places]]
        if settings.archive and is_local(settings.archive) and local_path(settings.archive).exists():
            status = local_path(settings.archive).stat()
            parts += [status.st_size, status.st_mtime_ns]
        elif not settings.archive and self.flavour == "auto" and self.graphics.gpus:
            parts += [self.graphics.driver, sorted({gpu.capability for gpu in self.graphics.gpus})]
        return short_hash(parts)

    def fits(self, plan: Plan) -> bool:
        """Whether the settings allow this build. It takes no look at the GPUs."""
        settings = self.settings
        if settings.archive:
            from_allowed_source = _letters(file_name(settings.archive)) == _letters(plan.torch.filename)
        else:
            from_allowed_source = settings.source in ("auto", plan.torch.origin)
        return (
            from_allowed_source
            and plan.platform == self.platform
            and settings.flavour in ("auto", plan.flavour)
            and (not self.specifier or values.allows(self.specifier, plan.version))
        )

    def best_of(self, plans: Iterable[Plan]) -> Plan | None:
        """The build that `auto` and "newest" mean among a lock's or a cache's."""
        fitting = sorted(filter(self.fits, plans), key=_recency, reverse=True)
        cuda = [plan for plan in fitting if plan.is_cuda]
        cpu = [plan for plan in fitting if not plan.is_cuda]
        if self.settings.flavour != "auto" or not cuda or len(fitting) == 1:
            return next(iter(fitting), None)
        if not self.graphics.gpus:
            return cuda[0] if self.cuda_required or not cpu else cpu[0]
        reasons = [why_unusable(plan.version, plan.flavour, plan.platform, self.graphics) for plan in cuda]
        if None not in reasons:
            raise no_usable_flavour(filter(None, reasons))
        return cuda[reasons.index(None)]


def no_usable_flavour(reasons: Iterable[str]) -> Unavailable:
    lines = "".join(f"\n  {reason}" for reason in dict.fromkeys(reasons))
    return Unavailable(
        f"No CUDA build on offer runs on this host's GPUs:{lines}",
        "Pass --flavour cpu, or name a CUDA flavour to take it anyway.",
    )


def _recency(plan: Plan) -> tuple[object, ...]:
    return release_numbers(plan.version), plan.flavour, not plan.cut_from, plan.torch.filename


def _letters(filename: str) -> str:
    return "".join(letter for letter in filename if letter.isascii() and letter.isalnum())
