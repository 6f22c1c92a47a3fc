"""Give an existing Python a toolchain that builds for its torch."""

import logging
import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from provisioner.errors import BadInput, MachineLacks, NetworkOrDisk, ProvisionError
from provisioner.findings import Finding, errors
from provisioner.machine.environment import Environment, as_it_is_started
from provisioner.machine.gpus import probe_driver
from provisioner.machine.python import Python, find_python, inactive_venv, read_python
from provisioner.portable import toolkits
from provisioner.portable.activation import system
from provisioner.portable.common import architecture_variables
from provisioner.portable.plan import Problem, host_platform
from provisioner.process import without_clone
from provisioner.project.generated import plan_for
from provisioner.resolve.request import SOURCES
from provisioner.rules.architectures import architecture_entries
from provisioner.rules.judge import judge
from provisioner.rules.stack import PLATFORMS, Gpu, Stack
from provisioner.rules.versions import Version, dotted, version
from provisioner.toolchain.needs import dev_packages, driver_warnings, named_libraries, refusals
from provisioner.toolchain.own import own_toolchain
from provisioner.toolchain.store import (
    Toolchain,
    choose_toolkit,
    chosen_toolkit,
    find_toolchains,
    pair,
    torch_site,
    watched_files,
)
from provisioner.toolchain.variables import PAIRING, remember, variables_for
from provisioner.workflows.context import Context, Reporter

log = logging.getLogger(__name__)

Command = Callable[..., str]
"""Returns the user's own command line with more flags, for a suggestion."""


@dataclass(frozen=True, kw_only=True)
class ExistingPython:
    """A Python that provision did not make. It is only read, and its toolchain goes into the user's cache."""

    typed: str
    found: Python
    own: Stack
    """Its part of the stack, with the GPUs that were named or are present."""
    gpus: Sequence[Gpu]
    """Those that were named."""
    toolkit: str
    changes_python: bool
    context: Context
    command: Command

    @classmethod
    def read(
        cls,
        python: str,
        context: Context,
        *,
        command: Command,
        gpus: Sequence[Gpu] = (),
        toolkit: str = "",
        changes_python: bool = True,
    ) -> "ExistingPython":
        """Read a Python, or an environment's folder. `changes_python` refuses one that cannot be installed into."""
        found, own = _read(python, gpus, changes_python=changes_python, dry_run=context.dry_run)
        context.reporter.warn(driver_warnings(found, own.gpus, probe_driver()))
        _toolkit_source(toolkit, own)
        return cls(
            typed=python,
            found=found,
            own=own,
            gpus=gpus,
            toolkit=toolkit,
            changes_python=changes_python,
            context=context,
            command=command,
        )

    def as_it_is(self) -> Environment:
        """Return it with no toolchain, unless it has its own."""
        if self._is_a_projects:
            return _with_own_toolchain(self.found, self.own, self.gpus)
        environ = without_clone(os.environ) if self.context.dry_run else os.environ
        python = self.found.executable
        return Environment(python=python, variables=as_it_is_started(python, environ), expected=self.own)

    def with_cached_toolchain(self) -> Environment | None:
        """Return it with a toolchain, if that takes no download and no installer."""
        at_hand = self._is_a_projects or isinstance(self._at_hand(self._packages(()), ()), Toolchain)
        return self.with_toolchain() if at_hand else None

    def with_toolchain(self, libraries: Collection[str] = (), headers: Collection[str] = ()) -> Environment:
        """Return it with a toolchain. A dry run installs nothing, so its variables may hold only the architectures.

        `libraries` are the CUDA libraries that the sources use, as in -lNAME, and `headers` other conda packages.
        """
        if self._is_a_projects:
            return self.as_it_is()
        found, own, context = self.found, self.own, self.context
        named = _toolkit_source(self.toolkit, own)[1]
        packages, tells = [*self._packages(libraries), *sorted(headers)], self.changes_python or context.dry_run
        at_hand = self._at_hand(packages, headers)
        toolchain: Toolchain | None
        if isinstance(at_hand, Toolchain):
            toolchain, stack = at_hand, at_hand.with_torch(own)
            origin = f"this machine's own, with {at_hand.nvcc}" if at_hand.nvcc else "cached"
            log.log(logging.INFO if tells else logging.DEBUG, "%s, %s", _describe(stack), origin)
            _require_msvc(stack, context)
        else:
            toolchain, stack = self._download(packages, at_hand)
        if tells:
            context.reporter.warn(judge(stack))
        borrowed = borrow_headers(found, context)
        plan = plan_for(stack, system_toolkit=bool(toolchain and toolchain.source == "system"), ccache=True)
        if not toolchain or context.dry_run:
            variables = {**os.environ, **architecture_variables(plan.architectures)}
            prefix = toolchain.prefix if toolchain else None
            return Environment(python=found.executable, variables=variables, toolchain=prefix, expected=stack)
        if named:
            choose_toolkit(toolchain, named)
        pairing = pair(found, toolchain, plan, borrowed)
        if not (self.gpus or self.toolkit or libraries or headers or toolchain.nvcc):
            remember(self.typed, pairing, watched_files(found, toolchain, borrowed))
        return Environment(
            python=found.executable,
            variables=variables_for(pairing, os.environ) | {PAIRING: pairing.text()},
            toolchain=toolchain.prefix,
            expected=stack,
            system_toolkit=toolchain.source == "system",
        )

    def _at_hand(self, packages: Sequence[str], headers: Collection[str]) -> Toolchain | Finding | None:
        """Return a toolchain that takes no download, or else why the machine's own will not do, if it was tried.

        The machine's own comes first if it is asked for. It comes last offline, or once a folder has been named.
        """
        source, named = _toolkit_source(self.toolkit, self.own)
        cached, remembered = _cached(self.own, packages, source, named), chosen_toolkit(None)
        is_wanted = source == "system" or (not (source or cached) and bool(self.context.offline or remembered))
        # Other libraries' headers come from conda-forge. Offline, the machine may well have them.
        if not is_wanted or (headers and not self.context.offline):
            return cached
        found = [] if named else installed_toolkits()
        with suppress(ProvisionError):
            found = [named_toolkit(named or remembered, ()), *found] if named or (remembered and not source) else found
        own = own_toolchain(self.found, self.own, found, packages, system.leave(os.environ))
        return own if isinstance(own, Toolchain) else cached or own

    def _download(self, packages: Sequence[str], why: Finding | None) -> tuple[Toolchain | None, Stack]:
        source, named = _toolkit_source(self.toolkit, self.own)
        if why:
            log.info("this machine's own toolchain will not do: %s", why.summary)
        try:
            return _resolve_and_install(self.own, packages, source, named, self.context, self.command)
        except NetworkOrDisk:
            if not (why and source and self.context.offline):
                raise
            fix = "\nor: ".join(
                filter(None, [why.fix or "install it, or load its module", "run once without --offline"])
            )
            raise MachineLacks.of([replace(why, severity="error", fix=fix)]) from None

    @property
    def _is_a_projects(self) -> bool:
        return self.found.environ.get("PROVISION_PREFIX") == os.path.realpath(self.found.prefix)

    def _packages(self, libraries: Collection[str]) -> list[str]:
        wanted = [*libraries, *named_libraries(os.environ.get("PROVISION_LIBRARIES", ""))]
        return dev_packages(torch_site(self.found), self.found.version, wanted, windows=self.own.windows)


def active_python() -> Path | None:
    """Return the Python of the activated venv or conda environment, if it has torch."""
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if os.environ.get(name):
            with suppress(ProvisionError):
                python = find_python(os.environ[name])
                if read_python(python, without_clone(os.environ)).torch:
                    return python
    return None


def offer_active_python(reporter: Reporter, command: Command) -> str:
    """Offer the active Python, or a .venv, to a command with no project and no --python. --yes does not accept it."""
    python = active_python() or inactive_venv()
    if python and reporter.confirm(f"There is no project here. Use {python}?"):
        return str(python)
    raise BadInput(
        f"there is no provision project in {Path.cwd()} or above it, and no --python",
        cause="no-project",
        evidence=f"this Python has torch: {python}"
        if python
        else "--python names a Python that has torch, and a project brings its own",
        fix=command("--python", str(python)) if python else "provision create",
    )


@cache
def installed_toolkits() -> list[toolkits.Toolkit]:
    """Return the toolkits that have headers, except an activated environment's own."""
    own = os.environ.get("PROVISION_PREFIX")
    named = [named_toolkit(path, ())] if (path := os.environ.get("PROVISION_TOOLKIT")) else []
    found = named or toolkits.find_toolkits(os.environ)
    return [toolkit for toolkit in found if toolkit.include and not (own and toolkit.nvcc.startswith(own))]


def named_toolkit(path: str, cuda: Version) -> toolkits.Toolkit:
    """Return the toolkit that --toolkit PATH names, or raise if it cannot build for this CUDA."""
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


def _read(python: str, gpus: Sequence[Gpu], *, changes_python: bool, dry_run: bool) -> tuple[Python, Stack]:
    """Return the Python, and its part of the stack. Raises if nothing can be built for it."""
    found = read_python(find_python(python), system.leave(without_clone(os.environ) if dry_run else os.environ))
    if host_platform() not in PLATFORMS:
        raise MachineLacks(f"{host_platform()} has no CUDA")
    stack = replace(found.stack, gpus=tuple(dict.fromkeys(gpus)) or served_gpus(found))
    if faults := refusals(found, stack.gpus, probe_driver(), changes_python=changes_python):
        raise MachineLacks.of(faults)
    return found, stack


def served_gpus(python: Python) -> tuple[Gpu, ...]:
    """Return this machine's GPUs. An old card that only drives the display must not stop the work for the others."""
    driver = probe_driver()
    served = [gpu for gpu in driver.gpus if not refusals(python, [gpu], driver, changes_python=False)]
    for gpu in set(driver.gpus) - set(served) if served else ():
        log.warning("nothing is built for %s, on which this torch does not run", gpu)
    return tuple(dict.fromkeys(served or driver.gpus))


def _with_own_toolchain(python: Python, own: Stack, gpus: Sequence[Gpu]) -> Environment:
    """Use a project's Python as it is. Its start-up hook sets the project's variables over any others."""
    prefix, variables = Path(python.environ["PROVISION_PREFIX"]), dict(python.environ)
    variables.pop(PAIRING, None)
    stack = replace(own, cuda=version(named_toolkit(variables["CUDA_HOME"], ()).version))
    if gpus:
        variables |= architecture_variables(architecture_entries(stack))
    return Environment(python=python.executable, variables=variables, prefix=prefix, toolchain=prefix, expected=stack)


def _toolkit_source(toolkit: str, own: Stack) -> tuple[str, str]:
    """Return one of SOURCES or "", and the toolkit's folder if one is named."""
    if toolkit.strip().lower() in SOURCES:
        return toolkit.strip().lower(), ""
    if not toolkit:
        return "", ""
    named = named_toolkit(toolkit, ())
    if faults := errors(judge(replace(own, cuda=version(named.version)))):
        raise MachineLacks.of([replace(fault, summary=f"--toolkit: {fault.summary}") for fault in faults])
    return "system", named.nvcc


def _cached(own: Stack, packages: Sequence[str], source: str, named: str) -> Toolchain | None:
    for toolchain in find_toolchains(own, packages, source):
        if toolchain.source != "system":
            return toolchain
        if version(toolchain.cuda)[:2] in _installed_minors(named or chosen_toolkit(toolchain)):
            return toolchain
    return None


def _installed_minors(named: str) -> dict[Version, str]:
    with suppress(ProvisionError):
        return toolkit_folders([named_toolkit(named, ())] if named else installed_toolkits())
    return {}


def _resolve_and_install(
    own: Stack, packages: Sequence[str], source: str, named: str, context: Context, command: Command
) -> tuple[Toolchain | None, Stack]:
    from provisioner.resolve.catalog import ChannelCatalog
    from provisioner.resolve.find import resolve_toolchain
    from provisioner.toolchain.installing import folder_for, install_toolchain, to_download

    catalog = ChannelCatalog(None, offline=context.offline)
    resolution = resolve_toolchain(
        catalog,
        own,
        toolkit=source,
        dev_packages=packages,
        ask=context.consent.ask_for_channels,
        installed=lambda: _installed_minors(named),
        command=command,
    )
    choice, folder = resolution.choices[own.platform], folder_for(resolution)
    stack = replace(own, cuda=choice.stack.cuda, gcc=choice.stack.gcc, gpus=choice.stack.gpus)
    if resolution.toolkit == "system" and stack.cuda[:2] not in _installed_minors(named):
        raise MachineLacks(
            f"no CUDA {dotted(stack.cuda[:2])} toolkit is installed",
            cause="cuda-toolkit-not-found",
            fix="install it, give its folder to --toolkit, or leave --toolkit out",
        )
    download = sum(package.size for package in to_download(resolution))
    log.info("%s, from %s", _describe(stack), ", ".join(resolution.channels))
    log.info("%.0f MB to download, into %s", download / 1e6, folder)
    _require_msvc(stack, context)
    if context.dry_run:
        return None, stack
    toolchain = install_toolchain(resolution, packages, catalog, context.reporter.downloading)
    return toolchain, toolchain.with_torch(own)


def _require_msvc(stack: Stack, context: Context) -> None:
    if stack.windows and not context.dry_run:
        from provisioner.workflows.msvc import ensure_msvc

        ensure_msvc(stack, context)


def borrow_headers(python: Python, context: Context) -> str:
    if python.has_headers and python.has_library:
        return ""
    from provisioner.resolve.catalog import ChannelCatalog
    from provisioner.toolchain.installing import fetch_headers, headers_folder, headers_package

    if not headers_folder(python).exists():
        catalog = ChannelCatalog(None, offline=context.offline)
        package = headers_package(python, catalog)
        log.info("this Python has no headers, so conda-forge's are used: %.0f MB to download", package.size / 1e6)
        if not context.dry_run:
            fetch_headers(python, package, catalog)
    return str(headers_folder(python))


def _describe(stack: Stack) -> str:
    nvcc, gcc = f"nvcc {dotted(stack.cuda[:2])}", f" and gcc {dotted(stack.gcc[:2])}" if stack.gcc else ""
    targets = ", ".join(architecture_entries(stack))
    return f"toolchain for torch {dotted(stack.torch)} and GPUs {targets}: {nvcc}{gcc}"
