"""provision wheel"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from provisioner.cli import output
from provisioner.cli.commands import build as flags
from provisioner.cli.existing_python import GpuOption, PythonOption, ToolkitOption, YesOption
from provisioner.cli.options import InstallMsvc, Json, Offline, Verbose
from provisioner.errors import ProvisionError

if TYPE_CHECKING:
    from provisioner.extensions.wheels import LabelledWheel


def command(
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder for the wheels.", show_default=False)],
    targets: flags.Targets = None,
    python: PythonOption = None,
    gpus: GpuOption = None,
    toolkit: ToolkitOption = "",
    port: flags.Port = False,
    force: flags.Force = False,
    jobs: flags.Jobs = None,
    settings: flags.Settings = None,
    yes: YesOption = False,
    install_msvc: InstallMsvc = False,
    as_json: Json = False,
    verbose: Verbose = False,
    offline: Offline = False,
) -> None:
    """Build wheels to hand to others. Each names the torch, CUDA and glibc that it needs."""
    output.start(as_json, verbose)
    from provisioner.cli.consent import Consent
    from provisioner.cli.terminal import Terminal
    from provisioner.extensions.request import Options, log_path
    from provisioner.extensions.targets import describe
    from provisioner.workflows.build import BuildRequest, check_out_folder, make_wheels, prepare

    out = out.expanduser().absolute()
    check_out_folder(out)
    options = Options(
        root=Path(),
        logs=Path(),
        port=port,
        force=force,
        jobs=jobs,
        offline=offline,
        command=flags.own_command,
    )
    request = BuildRequest(
        targets=targets or (),
        python=python,
        gpus=gpus or (),
        toolkit=toolkit,
        install_msvc=install_msvc,
        settings=settings or (),
        options=options,
    )
    reporter, failures = Terminal(), []
    prepared = prepare(request, reporter, Consent(yes=yes), changes_python=False)
    output.result["wheels"] = []
    for extension, outcome in make_wheels(prepared, out, reporter):
        if isinstance(outcome, ProvisionError):
            failures.append(outcome)
            output.failure(outcome)
            if (log := log_path(extension, prepared.options)).exists():
                output.note(f"the whole log is in {log}")
        else:
            _show(outcome, describe(extension.source))
    if failures:
        raise typer.Exit(flags.shared_exit_code(failures))


def _show(wheel: "LabelledWheel", source: str) -> None:
    from provisioner.rules.versions import dotted

    glibc = dotted(wheel.glibc)
    output.say(f"{'replaced' if wheel.replaced else 'wrote'} {wheel.path}")
    output.say(f"  needs {wheel.torch}" + (f" and glibc {glibc} or newer" if glibc else ""))
    if wheel.architectures:
        later = any(entry.endswith("+PTX") for entry in wheel.architectures)
        reach = "it runs on later GPUs too" if later else "with no PTX, it runs on no later generation of GPU"
        output.say(f"  has device code for {', '.join(wheel.architectures)}; {reach}")
    entry = {"name": wheel.name, "version": wheel.version, "source": source, "path": str(wheel.path)}
    output.result["wheels"].append(entry | {"torch": wheel.torch, "glibc": glibc, "architectures": wheel.architectures})
