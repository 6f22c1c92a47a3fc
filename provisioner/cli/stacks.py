"""Show a resolved stack, and what an update moved."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from provisioner.cli import output
from provisioner.install.sizes import StackSize
from provisioner.project.moves import Move
from provisioner.project.stacks import for_stack
from provisioner.resolve.reasons import Reason, reasons
from provisioner.resolve.resolver import ChosenStack
from provisioner.resolve.search import Resolution
from provisioner.resolve.trial import Choice
from provisioner.rules.architectures import architecture_entries, concerns_gpu
from provisioner.rules.msvc import toolset_range
from provisioner.rules.versions import dotted

_MOST_MOVES = 40


def show_stack(planned: ChosenStack, resolution: Resolution, sizes: Mapping[str, StackSize]) -> None:
    platforms = output.result.setdefault("platforms", {})
    needs = [str(need) for need in planned.outcome.met]
    for platform, choice in resolution.choices.items():
        rows = reasons(
            planned.request,
            resolution,
            platform,
            gpus_from=planned.gpus_from,
            kept=planned.kept,
            driver_cuda=planned.driver_cuda,
            why_wheels=planned.outcome.why_wheels,
            missed=[need.subject for need in planned.outcome.missed],
        )
        rows = [_as_preferred(row, planned.outcome.preferred) for row in rows]
        output.table([platform, "Choice", "Why"], [(row.part, row.choice, row.why) for row in rows])
        size = sizes[platform]
        least, about = ("", "about ") if size.complete else ("at least ", "at least ")
        output.say(
            f"{size.packages} packages: {least}{output.size(size.download)} to download, "
            f"{about}{output.size(size.disk)} on disk\n"
        )
        platforms[platform] = _stack_entry(choice) | {
            "toolkit": resolution.toolkit,
            "torch_from": resolution.torch_from,
            "download_bytes": size.download,
            "disk_bytes": size.disk,
            "reasons": [*map(str, rows), *needs],
        }
    output.result["channels"] = list(resolution.channels)
    for need in needs:
        output.say(f"from the sources: {need}")
    # The table has said why torch's CUDA is not nvcc's, and a warning about GPUs that nobody named is noise.
    found = [
        # A rule's fix is for an environment made by hand.
        replace(finding, fix="") if concerns_gpu(finding) else finding
        for choice in resolution.choices.values()
        for finding in choice.findings
        if finding.cause != "cuda-torch-version-mismatch" and (planned.request.gpus or not concerns_gpu(finding))
    ]
    output.findings(dict.fromkeys([*planned.outcome.warnings, *found]))


def _as_preferred(row: Reason, preferred: Mapping[str, str]) -> Reason:
    """Put the reason for a preferred version in place of the usual one. What follows a semicolon stays."""
    _, semicolon, rest = row.why.partition(";")
    return replace(row, why=preferred[row.part] + semicolon + rest) if row.part in preferred else row


def show_moves(moves: Sequence[Move], other_stack: str) -> None:
    rebuild = [move.name for move in moves if move.needs_rebuild]
    entry = {"moved": [asdict(move) for move in moves], "rebuild": bool(rebuild)}
    if other_stack:
        output.result.setdefault("other_stacks", {})[other_stack] = entry
    else:
        output.result |= entry
    stack = other_stack or output.settings.stack
    where = f" in {stack}" if stack else ""
    if not moves:
        output.say(f"nothing moved{where}")
        return
    brief = len(moves) > _MOST_MOVES and not output.settings.verbose
    shown = [move for move in moves if not brief or (move.old and move.new)]
    if shown:
        output.table(
            ["Platform", f"Moved{where}", "From", "To"],
            [(move.platform, move.name, move.old or "-", move.new or "-") for move in shown],
        )
    if shown != moves:
        added, removed = sum(not move.old for move in moves), sum(not move.new for move in moves)
        output.say(f"{added} added and {removed} removed{where}, which --verbose lists")
    if rebuild:
        changed = ", ".join(dict.fromkeys(rebuild))
        command = for_stack("provision build", stack)
        output.say(f"\n{changed} changed{where}, so rebuild your extensions, if you have any: {command}")


def _stack_entry(choice: Choice) -> dict[str, Any]:
    stack = choice.stack
    compiler: Mapping[str, str] = {
        "kind": "gcc",
        "version": dotted(stack.gcc),
        **dict.fromkeys(("min", "max"), dotted(stack.gcc[:2])),
    }
    if stack.windows:
        toolsets = toolset_range(stack)
        compiler = {"kind": "msvc", "min": dotted(toolsets.low), "max": dotted(toolsets.high)}
    return {
        "cuda": dotted(stack.cuda[:2]),
        "torch": choice.torch_version,
        "torch_cuda": dotted(stack.torch_cuda),
        "python": dotted(stack.python[:2]),
        "cudnn": dotted(stack.cudnn),
        "host_compiler": compiler,
        "architectures": architecture_entries(stack),
    }
