"""`provision list`."""

from __future__ import annotations

from typing import Any

import click

from provisioner.cli.options import SOURCES, json_option, settings_options, with_version
from provisioner.cli.terminal import output_json, show, table, terminal
from provisioner.plan import PROFILES, release_numbers
from provisioner.resolve.want import Want
from provisioner.settings import values
from provisioner.settings.model import FLAG, load_settings
from provisioner.store.cache import Cache


@click.command("list")
@click.argument("version", required=False)
@settings_options(("torch", "flavour", "platform", *SOURCES))
@json_option
def list_command(version: str | None, as_json: bool, **given: Any) -> None:
    """Show the builds on offer, and which are cached.

    \b
    Examples:
      provision list
      provision list '>=2.8' --flavour cu128
    """
    from provisioner.run import open_run

    settings = load_settings(with_version(given, version))
    # A project's own choice must not hide what else there is.
    specifier = settings.torch if settings.origin("torch") == FLAG else ""
    flavour = settings.flavour if settings.origin("flavour") == FLAG else "auto"
    want, cache = Want(settings), Cache(settings.cache_dir)
    with terminal() as reporter, open_run(settings, reporter, planning=True) as run:
        survey = run.resolver(want).survey()
        offered = survey.builds([release for release in survey.versions if values.allows(specifier, release)])
    cached: dict[tuple[str, str], set[str]] = {}
    for plan in cache.plans():
        if plan.platform == want.platform and values.allows(specifier, plan.version):
            offered.setdefault(plan.version, {}).setdefault(plan.flavour, "the cache")
            profiles = {profile for profile in PROFILES if cache.whole(cache.prefix(plan, profile))}
            cached.setdefault((plan.version, plan.flavour), set()).update(profiles)
    builds = [
        {
            "version": release,
            "flavour": name,
            "source": source,
            "cached": sorted(cached.get((release, name), ())),
        }
        for release in sorted(offered, key=release_numbers, reverse=True)
        for name, source in sorted(offered[release].items())
        if flavour in ("auto", name)
    ]
    if as_json:
        output_json({"platform": want.platform, "builds": builds})
    elif not builds:
        show(f"No build for {want.platform} matches. See all with `provision list`, or try another --source.")
    else:
        rows = [
            (build["version"], build["flavour"], build["source"], " ".join(build["cached"]))
            for build in builds
        ]
        show(*table([("VERSION", "FLAVOUR", "FROM", "CACHED"), *rows]))
