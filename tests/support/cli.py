"""Running provision as a user does: in a process of its own."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import forked

REPOSITORY = Path(__file__).resolve().parents[2]
SHARED = REPOSITORY.parent / "shared"
COMMAND = [sys.executable, "-m", "provisioner"]

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the shared material beside the checkout")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@dataclass
class Ran:
    code: int
    stdout: str
    stderr: str

    @property
    def text(self):
        return self.stdout + self.stderr

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def causes(self):
        return [finding["cause"] for finding in self.json["findings"]]


def provision(*arguments, cwd=None, env=None, stdin=b"", expect=None, fork=False):
    """`env` is added to this process's variables; a value of None removes one. `fork` saves Python's start."""
    variables = {**os.environ, "PYTHONIOENCODING": "utf-8", **(env or {})}
    variables = {name: str(value) for name, value in variables.items() if value is not None}
    if fork and hasattr(os, "fork"):
        code, stdout, stderr = forked.run(arguments, cwd, variables, stdin)
    else:
        done = subprocess.run(
            [*COMMAND, *map(str, arguments)], cwd=cwd, env=variables, input=stdin, capture_output=True
        )
        code, stdout, stderr = done.returncode, done.stdout, done.stderr
    ran = Ran(code, stdout.decode(errors="replace"), stderr.decode(errors="replace"))
    assert "This is a bug in provision" not in ran.stderr, ran.stderr
    assert expect is None or ran.code == expect, f"exit {ran.code}\n{ran.text}"
    return ran
