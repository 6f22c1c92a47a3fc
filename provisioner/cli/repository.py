"""Showing what was taken from a repository."""

from collections.abc import Sequence
from dataclasses import asdict

from provisioner.cli import output
from provisioner.extensions.targets import describe, label
from provisioner.project.requirements import FittedRequirement
from provisioner.sources.extension import Extension

_MOST_NAMES = 30


def show_repository(requirements: Sequence[FittedRequirement], extensions: Sequence[Extension]) -> None:
    if requirements:
        output.result["requirements"] = [asdict(taken) for taken in requirements]
        names = sorted({taken.name for taken in requirements if taken.status == "locked"})
        more = f", and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else ""
        output.say(f"the repository's requirements: {', '.join(names[:_MOST_NAMES]) or 'none'}{more}")
    if extensions:
        rows = [(extension.name or label(extension.source), describe(extension.source)) for extension in extensions]
        output.result["recorded"] = [{"name": name, "source": source} for name, source in rows]
        output.table(["Extension", "From"], rows)
        output.say("change this list with `provision add --extension` and `provision remove`, or in [tool.provision]")
