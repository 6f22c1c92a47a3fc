"""Replace this process with a command. `provision run` comes here without loading typer."""

import os
import signal
import subprocess
import sys

from provisioner.errors import BadInput
from provisioner.redact import printable
from provisioner.workflows.run import Launch


def replace_process(launch: Launch) -> int:
    command, variables = launch
    for problem in filter(None, map(variables.get, ("PROVISION_PROBLEM", "PROVISION_WARNING"))):
        print(f"warning: {printable(problem)}", file=sys.stderr)
    sys.stderr.flush()
    if sys.platform == "win32":
        # Windows has no exec. Ctrl-C and Ctrl-Break are the child's to handle.
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, lambda number, frame: None)
        return subprocess.call(command, env=variables)
    # Python ignores these, and the new program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(command[0], list(command), variables)
    except OSError as error:
        raise BadInput(f"{command[0]} cannot be run: {error.strerror}") from None
