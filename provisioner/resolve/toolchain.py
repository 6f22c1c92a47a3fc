"""The toolchain for a Python that already has its torch: the same search and rules, with no Python or torch pinned."""

from collections.abc import Callable, Mapping, Sequence

from provisioner.errors import NoStack
from provisioner.resolve.channels import Channels
from provisioner.resolve.consent import Ask
from provisioner.resolve.constraints import Constraint, constraints_of
from provisioner.resolve.find import find_toolkit
from provisioner.resolve.finder import Blocked, Finder, blocked_error
from provisioner.resolve.metadata import Catalog
from provisioner.resolve.request import Request
from provisioner.resolve.search import Resolution
from provisioner.resolve.torch_sources import InstalledTorch
from provisioner.resolve.trial import CCACHE
from provisioner.rules.stack import Stack
from provisioner.rules.versions import Version, dotted


def resolve_toolchain(
    catalog: Catalog,
    stack: Stack,
    *,
    toolkit: str = "",
    dev_packages: Sequence[str] = (),
    ask: Ask,
    installed: Callable[[], Mapping[Version, str]],
    command: Callable[..., str],
    limits: Sequence[Constraint] = (),
) -> Resolution:
    """`stack` holds the platform, torch, Python and GPUs. `command` writes the user's command with more flags."""
    request = Request(toolkit=toolkit, platforms=(stack.platform,), gpus=stack.gpus)
    extras = [] if stack.windows else [Constraint(kind="package", label=CCACHE.name, spec=CCACHE)]
    finder = Finder(catalog=catalog, request=request, channels=Channels(), installed=installed, extras=extras)
    wants = constraints_of(request, limits, (), list(installed()) if toolkit == "system" else ())
    try:
        found = find_toolkit(finder, wants, InstalledTorch(stack, dev_packages), ask)
    except Blocked as block:
        with_consent = "" if block.failure else command("--yes")
        raise blocked_error(block, wants, with_consent, command("--toolkit", "system")) from None
    if found:
        return found
    if refusals := finder.failures.refusals:
        raise NoStack.of([refusals[-1]])
    raise NoStack(
        f"no toolchain fits torch {dotted(stack.torch)} with CUDA {dotted(stack.torch_cuda)} on {stack.platform}",
        evidence="the packages for it do not solve together; --verbose shows the solver's account"
        if finder.failures.account
        else f"it needs nvcc {dotted(stack.torch_cuda)} or a later {stack.torch_cuda[0]}.x, and none is on offer",
        fix=""
        if toolkit == "system"
        else f"{command('--toolkit', 'system')}    # with NVIDIA's CUDA Toolkit installed",
        detail=finder.failures.account,
    )
