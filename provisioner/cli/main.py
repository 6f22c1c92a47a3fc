"""The entry point."""

import gc
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

INTERRUPTED = 130
# What a scheduler, `kill` or a closed terminal sends. Windows has SIGBREAK in place of SIGHUP.
_ENDING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


def main() -> NoReturn:
    # `python -m`, and a stray colon in PYTHONPATH, put the current folder first. It may be a stranger's clone.
    with suppress(OSError):
        sys.path[:] = [entry for entry in sys.path if entry not in ("", os.getcwd())]
    # Syntax trees and index pages are millions of objects, over which the collector would keep walking.
    gc.set_threshold(100_000, 50, 100)
    try:
        for number in (signal.SIGINT, *_ENDING):
            # nohup and a shell's background jobs ask for a signal to be ignored.
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, _interrupt)
        code = _dispatch(sys.argv[1:])
    except KeyboardInterrupt:
        # The terminal may be gone.
        with suppress(OSError):
            print("interrupted; it is safe to run the command again", file=sys.stderr)
        code = INTERRUPTED
    except BrokenPipeError:
        code = 1
    except Exception:
        import traceback

        from provisioner.redact import printable

        print(printable(traceback.format_exc()), "This is a bug in provision.", sep="", file=sys.stderr)
        code = 1
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    # py-rattler's threads can crash a normal interpreter exit, after all the work is done.
    os._exit(code)


def _interrupt(number: int, frame: object) -> NoReturn:
    """Stop as for Ctrl-C. A closing terminal sends its signal twice, which must not cut the clean-up short."""
    for ending in _ENDING:
        signal.signal(ending, lambda number, frame: None)
    # It is not imported here, since the signal may have come in the middle of its import. Until then nothing runs.
    if end_programs := getattr(sys.modules.get("provisioner.process"), "interrupt", None):
        end_programs()
    raise KeyboardInterrupt


def _dispatch(arguments: list[str]) -> int:
    code = _run_without_typer(arguments[1:]) if arguments[:1] == ["run"] else None
    if code is not None:
        return code
    from provisioner.cli.app import invoke

    return invoke(arguments)


def _run_without_typer(words: list[str]) -> int | None:
    """Run the plain forms of `run` at once. Return None to leave the command, or its failure, to typer."""
    python = None
    if words[:1] == ["--python"] and len(words) > 1:
        python, words = words[1], words[2:]
    elif words and words[0].startswith("--python="):
        python, words = words[0].partition("=")[2], words[1:]
    if words[:1] == ["--"]:
        words = words[1:]
    if not words or words[0].startswith("-"):
        return None
    from provisioner.cli.exec import replace_process
    from provisioner.errors import ProvisionError
    from provisioner.workflows.run import run_as_before, run_in_only_stack

    with suppress(ProvisionError, OSError):
        if launch := run_in_only_stack(words) if python is None else run_as_before(python, words):
            return replace_process(launch)
    return None
