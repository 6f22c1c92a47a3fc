"""Everything that reaches the terminal. Text is never read as markup, and is cleared of credentials and escapes."""

import io
import json
import logging
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any, TextIO

import typer

from provisioner.errors import AlreadyReported, ProvisionError
from provisioner.findings import Finding, label_fix
from provisioner.project.stacks import for_stack
from provisioner.redact import printable

if TYPE_CHECKING:
    from rich.console import Console


@dataclass
class _Settings:
    json: bool = False
    verbose: bool = False
    stack: str = ""
    """The stack that suggested commands have to name, where there is a choice."""


settings = _Settings()
result: dict[str, Any] = {}
"""The object that --json prints when the command ends, also when it fails."""


class _Progress(logging.Handler):
    """Prints what the library logs: INFO is progress, and DEBUG is for --verbose."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            _write(sys.stderr, "warning", record.getMessage())
        elif record.levelno >= logging.INFO or settings.verbose:
            note(record.getMessage())


def set_up() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    logger = logging.getLogger("provisioner")
    logger.handlers = [_Progress()]
    logger.setLevel(logging.DEBUG)


def start(as_json: bool = False, verbose: bool = False) -> None:
    settings.json, settings.verbose = as_json, verbose


def say(text: str = "") -> None:
    """Print part of the command's answer."""
    print(printable(text), file=_answer_stream(), flush=True)


def note(text: str) -> None:
    """Print progress, to standard error."""
    print(printable(text), file=sys.stderr, flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False, show_header=any(header), padding=(0, 1))
    for name in header:
        grid.add_column(name, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    target = console(_answer_stream())
    with target.capture() as captured:
        target.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), file=_answer_stream(), flush=True)


def console(stream: TextIO) -> "Console":
    from rich.console import Console

    return Console(file=stream, highlight=False, markup=False, emoji=False, width=None if stream.isatty() else 400)


def findings(found: Iterable[Finding], *, stream: TextIO | None = None) -> None:
    """Show findings in rustc's shape, and add them to the JSON result. Neighbours with the same fix share it."""
    stream = stream or _answer_stream()
    recorded = result.setdefault("findings", [])
    found = (each.with_fix(for_stack(each.fix, settings.stack)) if settings.stack else each for each in found)
    for fix, group in groupby(found, key=lambda finding: finding.fix):
        for finding in group:
            recorded.append(finding.as_json())
            _write(stream, finding.severity, f"{finding.summary} [{finding.cause}]")
            for line in finding.evidence.splitlines():
                print(printable(f"  {line}"), file=stream)
        for label, text in label_fix(fix):
            _write(stream, label, text)


def record_package(name: str, source: str, files: int | None) -> str:
    """Add to the JSON result how a package is got, and return that in words. A prebuilt one has no `files`."""
    status = "prebuilt" if files is None else "compiles"
    result.setdefault("packages", []).append({"name": name, "source": source, "status": status, "files": files or 0})
    if files == 0:
        return "nothing to compile"
    return status if files is None else f"compiles {files} file{'s' * (files != 1)}"


def failure(error: ProvisionError) -> None:
    if error.detail and settings.verbose:
        note(error.detail)
    # In the JSON result an error's findings go before earlier ones, unless they only sum up earlier failures.
    earlier = [] if isinstance(error, AlreadyReported) else result.pop("findings", [])
    findings(error.findings, stream=sys.stderr)
    result["findings"] += earlier


def finish() -> None:
    if settings.json:
        print(json.dumps(_printable_json(result), indent=2))


def interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def _answer_stream() -> TextIO:
    """Return where answers go. With --json, standard output holds nothing but the JSON object."""
    return sys.stderr if settings.json else sys.stdout


def _write(stream: TextIO, label: str, text: str) -> None:
    colour = {"error": "red", "warning": "yellow"}.get(label, "green")
    typer.echo(f"{typer.style(f'{label}:', fg=colour, bold=True)} {printable(text)}", file=stream)


def _printable_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _printable_json(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_printable_json(each) for each in value]
    return printable(value) if isinstance(value, str) else value
