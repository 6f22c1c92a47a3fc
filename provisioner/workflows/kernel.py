"""provision export kernel: a Jupyter kernel that starts a Python with its toolchain."""

import ast
import json
import os
import re
import sys
from pathlib import Path

from provisioner import process
from provisioner.errors import MachineLacks
from provisioner.machine.python import find_python
from provisioner.state import digest
from provisioner.workflows.uv_project import uv_project_of

_ASK = "import ipykernel, jupyter_core.paths as p; print('kernels', ascii(p.jupyter_data_dir()))"


def export_kernel(python: str) -> Path:
    """Write the kernel where this user's Jupyter and editors look, and return its file."""
    executable = find_python(python)
    answer = re.search(r"(?m)^kernels (.*)", process.run([executable, "-I", "-c", _ASK], timeout=120).output)
    prefix = executable.parent.parent if executable.parent.name in ("bin", "Scripts") else executable.parent
    if not answer:
        pip = process.quote(["provision", "run", "--python", executable, "pip", "install", "ipykernel"])
        if project := uv_project_of(prefix):
            pip = process.quote(["uv", "add", "--project", project, "--dev", "ipykernel"])
        raise MachineLacks(f"{executable} has no ipykernel, which a notebook needs", fix=pip)
    start = [sys.executable, "-m", "provisioner", "run", "--python", str(executable), str(executable)]
    kernel = {
        "argv": [*start, "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        "display_name": f"{os.path.join(prefix.parent.name, prefix.name)} with nvcc",
        "language": "python",
    }
    file = Path(ast.literal_eval(answer[1]), "kernels", f"provision-{digest(str(executable))[:8]}", "kernel.json")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(kernel, indent=2), encoding="utf-8")
    return file
