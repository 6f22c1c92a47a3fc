"""From a request, a manifest and this machine to a resolved stack. Nothing is written."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from provisioner.checks.visual_studio import chosen_toolset, msvc_findings
from provisioner.errors import BadInput, MachineLacks
from provisioner.findings import Finding, errors
from provisioner.machine.gpus import probe_driver
from provisioner.portable import toolkits
from provisioner.portable.plan import Problem, host_platform
from provisioner.project.generated import read_record
from provisioner.project.manifest import Manifest, names_pytorch_index, torch_limits
from provisioner.resolve.catalog import Catalog, ChannelCatalog, channel_name
from provisioner.resolve.conflicts import Command
from provisioner.resolve.consent import Ask
from provisioner.resolve.constraints import constraints_of
from provisioner.resolve.offers import offers
from provisioner.resolve.request import Request, parse_channel
from provisioner.resolve.resolver import Resolved, resolve
from provisioner.resolve.search import Channels, Finder
from provisioner.resolve.specs import parse_spec
from provisioner.rules.cuda import oldest_driver
from provisioner.rules.judge import judge
from provisioner.rules.stack import PLATFORMS, Need, Stack
from provisioner.rules.versions import Span, Version, dotted, version
from provisioner.scan.pip_file import Entry
from provisioner.sources.index import Source
from provisioner.workflows.indexes import project_indexes


@dataclass(frozen=True, kw_only=True)
class Planned:
    request: Request
    """As it is to be stored: with the platforms, GPUs and installed toolkit that were left to this machine."""
    outcome: Resolved
    gpus_from: str
    kept: bool
    """Whether the stack is the one that was locked, and was preferred for that."""
    driver_cuda: Version


def open_catalog(
    manifest: Manifest,
    obtain_consent: Callable[[Sequence[Source]], None],
    places: Sequence[Entry] | None = None,
    *,
    offline: bool,
) -> ChannelCatalog:
    """Open a manifest's channels as pixi would read them, and its Python indexes with those that `places` name."""
    return ChannelCatalog(
        manifest.project.root,
        offline=offline,
        system=manifest.system(),
        exclude_newer=manifest.exclude_newer(),
        indexes=partial(project_indexes, manifest, places),
        obtain_consent=obtain_consent,
    )


def plan(
    manifest: Manifest,
    request: Request,
    catalog: Catalog,
    *,
    keep: Mapping[str, Stack],
    ask: Ask,
    command: Command,
    needs: Sequence[Need] = (),
    port: bool = False,
    folders: Sequence[str] = (),
) -> Planned:
    """`keep` holds the stacks to stay with if they still fit.

    `needs` are added to those that the scan finds, and `folders` are those of the recorded extensions.
    """
    asked, gpus_from = request, "as asked" if request.gpus else "the default, as no GPU is named or present"
    request = replace(request, platforms=request.platforms or _default_platforms(manifest))
    if manifest.feature and not request.torch_from:
        request = replace(request, torch_from="conda")
    driver_cuda = _driver_cuda() if host_platform() in request.platforms else ()
    # A project keeps its list, whoever updates it.
    if not (request.gpus or manifest.settings) and (present := probe_driver().gpus):
        request, gpus_from = replace(request, gpus=tuple(dict.fromkeys(present))), "this machine's"

    from_specs = [parse_channel(spec.channel) for spec in map(parse_spec, request.packages) if spec.channel]
    pins = [*manifest.user_constraints(request.platforms), *torch_limits(manifest, request.platforms)]
    finder = Finder(
        catalog=catalog,
        request=request,
        channels=Channels(
            named=tuple(map(channel_name, (*request.channels, *from_specs))),
            workspace=manifest.user_channels,
            agreed=manifest.our_channels,
            for_packages=bool(request.packages),
            pytorch_index=names_pytorch_index(manifest),
        ),
        installed=lambda: toolkit_folders(installed_toolkits()),
        driver_cuda=driver_cuda if len(request.cuda) < 2 else (),
        distance=lambda stack: _differs(stack, keep.get(stack.platform)) or _lacks_toolset(stack, request, keep),
        python=next((stack.python[:2] for stack in keep.values()), ()),
    )

    def as_typed(changed: Request, *more: str) -> str:
        """Leave out what the user left to this machine."""
        defaults = {
            key: getattr(asked, key)
            for key in ("platforms", "gpus", "torch_from")
            if getattr(changed, key) == getattr(request, key)
        }
        return command(replace(changed, **defaults), *more)

    open_choice = request.toolkit == "system" and len(request.cuda) < 2
    installed = (
        [minor for minor in finder.installed() if minor in Span(request.cuda, request.cuda)] if open_choice else []
    )
    scanned = _needs(manifest, request, folders)
    more = [need for need in needs if not any(need.package and need.package == found.package for found in scanned)]
    needs = [need for need in (*scanned, *more) if not (port and need.liftable)]
    outcome = resolve(finder, constraints_of(request, pins, driver_cuda, installed), needs, ask, as_typed)
    request = replace(request, torch_from="wheels" if outcome.resolution.torch_from == "wheels" else "")
    if outcome.resolution.toolkit == "system":
        minors = {choice.stack.cuda[:2] for choice in outcome.resolution.choices.values()}
        request = replace(request, toolkit="system", cuda=min(minors) if len(minors) == 1 else request.cuda)
    choices = outcome.resolution.choices
    kept = all(name in keep and not _differs(choice.stack, keep[name]) for name, choice in choices.items())
    return Planned(kept=kept, request=request, outcome=outcome, gpus_from=gpus_from, driver_cuda=driver_cuda)


@cache
def installed_toolkits() -> list[toolkits.Toolkit]:
    """Those with headers, but not an activated environment's own."""
    own = os.environ.get("PROVISION_PREFIX")
    named = [named_toolkit(path, ())] if (path := os.environ.get("PROVISION_TOOLKIT")) else []
    found = named or toolkits.find_toolkits(os.environ)
    return [toolkit for toolkit in found if toolkit.include and not (own and toolkit.nvcc.startswith(own))]


def named_toolkit(path: str, cuda: Version) -> toolkits.Toolkit:
    """The toolkit of --toolkit PATH."""
    try:
        toolkit = toolkits.inspect(os.path.expanduser(path))
    except Problem as problem:
        kind = MachineLacks if os.path.exists(path) else BadInput
        raise kind(
            f"--toolkit: {problem}",
            cause="cuda-toolkit-not-found",
            evidence="--toolkit takes system, nvidia, conda-forge, or the folder that holds bin/nvcc",
        ) from None
    try:
        return toolkits.check_toolkit(toolkit, dotted(cuda[:2]))
    except Problem as problem:
        cause = "cuda-dev-headers-missing" if not toolkit.include else "cuda-home-wrong"
        raise MachineLacks(f"--toolkit: {problem}", cause=cause, fix="name another toolkit, or change --cuda") from None


def toolkit_folders(found: list[toolkits.Toolkit]) -> dict[Version, str]:
    """Return the folder of the toolkit to use for each CUDA minor, the oldest first."""
    minors = sorted({version(toolkit.version)[:2] for toolkit in found})
    return {minor: chosen.root for minor in minors if (chosen := toolkits.choose_toolkit(found, dotted(minor)))}


def _default_platforms(manifest: Manifest) -> tuple[str, ...]:
    listed = tuple(dict.fromkeys(platform for platform in manifest.platforms if platform in PLATFORMS))
    if not listed and host_platform() not in PLATFORMS:
        raise BadInput(
            f"{host_platform()} has no CUDA", fix="name the platforms to lock for, such as --platform linux-64"
        )
    return listed or (host_platform(),)


def _driver_cuda() -> Version:
    driver = probe_driver()
    if known := version(os.environ.get("CONDA_OVERRIDE_CUDA", "")) or driver.cuda:
        return known
    floors = {major: oldest_driver((major,), windows=host_platform() == "win-64") for major in range(11, 30)}
    return max(((major,) for major, floor in floors.items() if () < floor <= driver.version), default=())


def _needs(manifest: Manifest, request: Request, folders: Sequence[str]) -> list[Need]:
    if not (request.scan and manifest.project.root.is_dir()):
        return []
    from provisioner.port.needs import scan

    return scan(manifest.project.root, read_record(manifest.project).files, folders)


def _differs(stack: Stack, kept: Stack | None) -> int:
    return (
        sum((stack.cuda[:2] != kept.cuda[:2], stack.torch != kept.torch, stack.torch_cuda != kept.torch_cuda))
        if kept
        else 0
    )


def _lacks_toolset(stack: Stack, request: Request, keep: Mapping[str, Stack]) -> bool:
    """Where the CUDA minor is left open, one that this machine's Visual Studio can build for comes first."""
    if keep or len(request.cuda) > 1 or not (stack.windows and stack.platform == host_platform()):
        return False
    return not _has_toolset(Stack(platform=stack.platform, cuda=stack.cuda, torch=stack.torch[:2]))


@cache
def _has_toolset(stack: Stack) -> bool:
    return bool(chosen_toolset(stack, os.environ))


def toolset_findings(stack: Stack, catalog: Catalog, verb: str) -> list[Finding]:
    """Why this machine has no toolset for a stack, with another stack that is on offer and suits one that it has."""
    if not (stack.windows and stack.platform == host_platform()) or chosen_toolset(stack, os.environ):
        return []

    def alternative(toolset: Version) -> str:
        offered = [offer.stack for offer in offers(catalog, stack.platform) if not offer.needs]
        suited = [
            other for other in offered if not errors(judge(replace(other, msvc=toolset, gpus=stack.gpus, cudnn=())))
        ]
        return Request(cuda=suited[0].cuda[:2]).command(verb) if suited else ""

    return msvc_findings(stack, os.environ, alternatives=alternative)
