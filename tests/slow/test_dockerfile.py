"""The Dockerfile's instructions, carried out in a folder that stands for the image's /opt."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from tests.support import conda
from tests.support.cli import provision
from tests.support.trees import write_tree

pytestmark = pytest.mark.slow

# Without torch's headers, so that it compiles in seconds.
EXTENSION = {
    "setup.py": """from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
setup(name="tiny", ext_modules=[CUDAExtension("tiny", ["tiny.cu"])], cmdclass={"build_ext": BuildExtension})
""",
    "tiny.cu": """#include <Python.h>
__global__ void kernel() {}
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny", "built", -1, 0};
PyMODINIT_FUNC PyInit_tiny(void) { return PyModule_Create(&definition); }
""",
}


def test_the_dockerfiles_commands_give_an_environment_with_the_extensions(real_project, tmp_path):
    context, opt = tmp_path / "context", tmp_path / "opt"
    shutil.copytree(real_project, context, ignore=shutil.ignore_patterns(".pixi"))
    write_tree(context / "ops", EXTENSION)
    provision("add", "--extension", "ops", "--no-install", cwd=context, expect=0)
    provision("export", "docker", cwd=context, expect=0)
    # What the first image comes with.
    (opt / "conda/conda-meta").mkdir(parents=True)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/micromamba").symlink_to(conda.tool("micromamba"))
    # The commands run as whoever runs the tests.
    for name, script in {"useradd": "true", "install": 'shift 5; mkdir "$@"'}.items():
        write_tree(tmp_path / "bin", {name: f"#!/bin/sh\n{script}\n"}).joinpath(name).chmod(0o755)
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("CONDA_", "CUDA_"))}
    variables |= {"PATH": f"{tmp_path}/bin:/usr/bin:/bin", "MAMBA_ROOT_PREFIX": f"{opt}/conda"}
    variables["CONDA_PKGS_DIRS"] = f"{opt}/conda/pkgs"

    # This machine's package cache and certificates are used.
    text = (context / "Dockerfile").read_text().replace("\\\n", "").replace(" --chown=dev:dev", "")
    text = text.replace("SSL_CERT_FILE=", "UNUSED=").replace("PIXI_CACHE_DIR=", "UNUSED=")
    script = ["set -e"]
    for line in text.replace("/opt/", f"{opt}/").splitlines():
        word, _, rest = line.partition(" ")
        if word == "COPY" and not rest.startswith("--from"):
            *sources, target = shlex.split(rest)
            script.append(shlex.join(["cp", "-r", *(f"{context}/{source}" for source in sources), target]))
        forms = {"RUN": f"sh -c {shlex.quote(rest)}", "WORKDIR": f"cd {rest}"}
        forms |= {"ARG": f"export {rest}", "ENV": f"export {rest}"}
        script.append(forms.get(word, ""))
    script.append("activated sh -c 'cat $PIP_CONSTRAINT'")
    script.append("activated python -c 'import torch, tiny; print(tiny.__doc__)'; activated printenv CUDAARCHS")
    done = subprocess.run(["sh", "-c", "\n".join(script)], env=variables, capture_output=True, text=True)
    shutil.rmtree(opt)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-2:] == ["built", "90"]
    # The image's pip is held to the locked torch.
    torch = re.search(r"(?m)^# torch (\S+),", text)[1]
    assert done.stdout.splitlines()[-3].startswith(f"torch=={torch}")
