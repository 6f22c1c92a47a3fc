"""The Reporter of the command line. Each step is printed, and added to the JSON result."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from provisioner.cli import output
from provisioner.findings import Finding
from provisioner.project.stacks import for_stack
from provisioner.redact import printable
from provisioner.verify.workspace import Stage, skipped

if TYPE_CHECKING:
    from provisioner.errors import ProvisionError
    from provisioner.extensions.request import Binary, Built, LabelledWheel
    from provisioner.install.sizes import StackSize
    from provisioner.project.moves import Move
    from provisioner.project.requirements import FittedRequirement
    from provisioner.repairs import RecordedRepair
    from provisioner.resolve.resolver import ChosenStack
    from provisioner.resolve.search import Resolution
    from provisioner.sources.extension import Extension
    from provisioner.workflows.install import Ready
    from provisioner.workflows.probing import Verdict

_LOADING = {
    "loaded": "loads",
    "loaded-with-stub": "loads with a stub of the NVIDIA driver, which this machine lacks",
    "failed": "does not load, and is not one of the modules that were compiled",
    "needs-driver": "loading skipped: it needs the NVIDIA driver",
}
_MOST_NAMES = 30
_MOST_SCRIPTS = 6
_SHOWN_BYTES = 1_000_000


class Terminal:
    def findings(self, found: Iterable[Finding]) -> None:
        output.findings(found)

    def warn(self, found: Iterable[Finding]) -> None:
        output.findings(found, stream=sys.stderr)

    def can_ask(self) -> bool:
        return output.interactive()

    def ask(self, question: str, default: str) -> str:
        return str(typer.prompt(question, default=default, err=True))

    def confirm(self, question: str) -> bool:
        return output.interactive() and typer.confirm(printable(question), err=True)

    def using_stack(self, name: str, why: str, *, is_alone: bool = False) -> None:
        output.result["stack"], output.settings.stack = name, "" if is_alone else name
        if why and not is_alone:
            output.note(f"using the stack {name}, {why}")

    def stack(self, planned: "ChosenStack", resolution: "Resolution", sizes: dict[str, "StackSize"]) -> None:
        from provisioner.cli.stacks import show_stack

        show_stack(planned, resolution, sizes)

    def repository(
        self,
        requirements: Sequence["FittedRequirement"],
        extensions: Sequence["Extension"],
        packages: Sequence[tuple[str, str, int | None]],
    ) -> None:
        from provisioner.extensions.targets import describe, name_of

        if requirements:
            output.result["requirements"] = [asdict(each) for each in requirements]
            names = sorted({each.name for each in requirements if each.status == "locked"})
            more = f", and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else ""
            output.say(f"the repository's requirements: {', '.join(names[:_MOST_NAMES]) or 'none'}{more}")
        if packages:
            output.result["packages"] = []
            lines = [
                (name, source, output.record_package(name, source, files))
                for name, source, files in dict.fromkeys(packages)
            ]
            output.table(["Extension", "From", ""], lines)
        if extensions:
            rows = [(name_of(extension), describe(extension.source)) for extension in extensions]
            output.result["recorded"] = [{"name": name, "source": source} for name, source in rows]
            output.say(
                "change this list with `provision add --extension` and `provision remove`, or in [tool.provision]"
            )

    def recorded(
        self,
        entry_points: Sequence[str],
        side_scripts: Mapping[str, Sequence[str]],
        repairs: Sequence["RecordedRepair"],
        new: Sequence["RecordedRepair"],
    ) -> None:
        unchecked = [{"path": path, "status": "unchecked", "why": "nothing was run"} for path in entry_points]
        if entry_points and "entry_points" not in output.result:
            output.result["entry_points"] = unchecked
            output.say(f"entry points: {', '.join(entry_points)}; --entry names others")
        for script, modules in list(side_scripts.items())[:_MOST_SCRIPTS]:
            output.say(f"  the side script {script} would also need {', '.join(modules)}")
        if more := list(side_scripts)[_MOST_SCRIPTS:]:
            output.say(f"  and {len(more)} more side scripts, which --json lists")
        if side_scripts:
            output.result["side_scripts"] = [{"path": path, "needs": needs} for path, needs in side_scripts.items()]
        output.result["repairs"] = [asdict(repair) for repair in repairs]
        if new:
            output.table(["Repair", "", "Why"], [(repair.action, repair.target, repair.why) for repair in new])

    def probed(self, verdicts: Sequence["Verdict"]) -> None:
        output.result["entry_points"] = [asdict(each) for each in verdicts]
        for each in verdicts:
            words = {"imports": "imports", "fails": "does not import", "unchecked": "is unchecked"}[each.status]
            output.say(f"{each.path} {words}" + (f": {each.why}" if each.why else ""))

    def proposed(self, repairs: Sequence["RecordedRepair"]) -> None:
        output.result["repairs"] = [asdict(repair) for repair in repairs]
        output.table(["Proposed", "", "Why"], [(repair.action, repair.target, repair.why) for repair in repairs])

    def repaired(self, repairs: Sequence["RecordedRepair"]) -> None:
        output.result["repairs"] = [asdict(repair) for repair in repairs]

    def built(self, extension: "Extension", outcome: "Built | ProvisionError", log: Path) -> None:
        from provisioner.extensions.request import Built
        from provisioner.extensions.targets import describe, name_of

        entry = {"name": name_of(extension), "source": describe(extension.source)}
        if isinstance(outcome, Built) and outcome.wheel:
            _show_wheel(outcome.wheel, outcome.binaries, entry["source"])
            return
        # Each round of repairs finds the earlier builds current.
        earlier = [each for each in output.result.get("extensions", ()) if each["source"] == entry["source"]]
        if isinstance(outcome, Built) and _is_current(outcome) and earlier:
            return
        if isinstance(outcome, Built):
            _show_built(outcome)
            entry |= _built_entry(outcome) | {"name": extension.name or outcome.name}
        else:
            output.note(f"{entry['name']} failed:")
            output.failure(outcome)
            entry["status"] = "failed"
            if log.exists():
                output.note(f"the whole log is in {log}")
        output.result.setdefault("extensions", []).append(entry | {"log": str(log)})

    def moves(self, moves: Sequence["Move"], *, other_stack: str = "") -> None:
        from provisioner.cli.stacks import show_moves

        show_moves(moves, other_stack)

    def locked(self, root: Path) -> None:
        output.say(f"locked in {root}")

    @contextmanager
    def downloading(self, total: int) -> Iterator[Callable[[float], None]]:
        if not total or not sys.stderr.isatty():
            shown = [0]

            def show(done: float) -> None:
                """Print a line for each fifth, since a log cannot show a bar."""
                if total >= _SHOWN_BYTES and (fifths := int(5 * done / total)) > shown[0]:
                    shown[0] = fifths
                    output.note(f"downloaded {20 * fifths}% of {output.size(total)}")

            yield show
            return
        from rich import progress

        columns = ("downloading", progress.BarColumn(), progress.DownloadColumn(), progress.TimeElapsedColumn())
        with progress.Progress(*columns, console=output.console(sys.stderr)) as bar:
            task = bar.add_task("", total=total)
            yield lambda done: bar.update(task, completed=done)

    def installed(self, prefix: Path) -> None:
        output.result["prefix"] = str(prefix)

    def verifying(self, names: Sequence[str]) -> None:
        output.result["stages"] = []
        output.note("Verifying" + (" (the jit stage takes minutes)" if "jit" in names else ""))

    def stage(self, stage: Stage) -> None:
        output.result["stages"].append(_stage_entry(stage))
        outcome = stage.outcome
        seconds = "" if outcome.status == "skipped" else f"{stage.seconds:.1f} s"
        output.say(f"  {stage.name:<10} {outcome.status:<7} {seconds:>8}  {outcome.detail}")
        if outcome.status != "failed":
            # `create` has already shown what the rules say of the lock.
            shown = output.result.get("findings", [])
            output.findings(finding for finding in outcome.findings if finding.as_json() not in shown)

    def verify_skipped(self, names: Sequence[str], reason: str) -> None:
        output.result["stages"] = [_stage_entry(Stage(name=name, outcome=skipped(reason))) for name in names]
        output.say(f"Verification skipped ({', '.join(names)}): {reason}")


def ready_line(ready: "Ready", first: str = "") -> str:
    """Return an install's last line. It says "ready" only where nothing is known to be missing."""
    return for_stack(_ready_line(ready, first), output.settings.stack)


def _ready_line(ready: "Ready", first: str) -> str:
    after = f", after `{ready.activate}`" if ready.activate else ""
    count = "1 extension" if ready.unbuilt == 1 else f"{ready.unbuilt} extensions"
    if ready.probed and ready.probed.needs_build:
        return f"installed: {first}build the extensions and check the entry points with `provision fix`{after}"
    if ready.probed and (unchecked := [each.path for each in ready.probed.verdicts if each.status == "unchecked"]):
        names = ", ".join(unchecked)
        return f"installed, but {names} could not be checked here: {first}run with `provision run COMMAND`{after}"
    if ready.unbuilt:
        return f"installed: {first}build {count} with `provision build`{after}"
    if ready.missing:
        return f"installed, but the repository cannot import {', '.join(ready.missing)}{after}; see the warning above"
    usage = "run with" if ready.has_extensions or ready.probed else "build with `provision build` or"
    return f"ready: {first}" + (ready.activate or f"{usage} `provision run COMMAND`")


def _stage_entry(stage: Stage) -> dict[str, object]:
    outcome = stage.outcome
    return {"name": stage.name, "status": outcome.status, "seconds": round(stage.seconds, 2), "detail": outcome.detail}


def _is_current(built: "Built") -> bool:
    return built.status == "current" or (built.status == "prebuilt" and not built.origin)


def _show_built(built: "Built") -> None:
    package = f"{built.name} {built.version}"
    if _is_current(built):
        output.say(f"{package} is current")
        return
    editable = ", editable" if built.editable else ""
    origin = {"stored": ", from the store", "prebuilt": f", prebuilt, from {built.origin}"}.get(built.status, "")
    output.say(f"installed {package}{editable}{origin}")
    for binary in built.binaries:
        output.say(f"  {binary.module}: {_LOADING[binary.loading]}; {_describe_device_code(binary)}")


def _show_wheel(wheel: "LabelledWheel", binaries: Sequence["Binary"], source: str) -> None:
    from provisioner.rules.versions import dotted

    glibc = dotted(wheel.glibc)
    output.say(f"{'replaced' if wheel.replaced else 'wrote'} {wheel.path}")
    output.say(f"  needs {wheel.torch}" + (f" and glibc {glibc} or newer" if glibc else ""))
    if wheel.architectures:
        later = any(entry.endswith("+PTX") for entry in wheel.architectures)
        reach = "it runs on later GPUs too" if later else "with no PTX, it runs on no later generation of GPU"
        output.say(f"  has device code for {', '.join(wheel.architectures)}; {reach}")
    for binary in binaries:
        output.say(f"  {binary.module}: {_LOADING[binary.loading]}")
    entry: dict[str, Any] = {"name": wheel.name, "version": wheel.version, "source": source, "path": str(wheel.path)}
    entry["binaries"] = [{"module": binary.module, "loading": binary.loading} for binary in binaries]
    entry |= {"stack": output.result["stack"]} if "stack" in output.result else {}
    output.result["wheels"].append(entry | {"torch": wheel.torch, "glibc": glibc, "architectures": wheel.architectures})


def _built_entry(built: "Built") -> dict[str, Any]:
    """Return a build's entry in the JSON result."""
    return {
        "name": built.name,
        "version": built.version,
        "status": built.status,
        "editable": built.editable,
        "jobs": built.jobs,
        "binaries": [
            {
                "module": binary.module,
                "path": str(binary.path),
                "loading": binary.loading,
                "architectures": binary.architectures,
            }
            for binary in built.binaries
        ],
    }


def _describe_device_code(binary: "Binary") -> str:
    return f"device code for {', '.join(binary.architectures)}" if binary.architectures else "no device code"
