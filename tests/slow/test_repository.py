"""From a clone to running code, for its author, a teammate, and a teammate with pixi alone. It uses PyPI."""

import os
import shutil
import subprocess

import pytest

from provisioner.pixi.runner import get_pixi
from provisioner.project.project import project_in
from tests.support.building import git, repository
from tests.support.cli import provision
from tests.support.team import edit
from tests.support.trees import write_tree

pytestmark = pytest.mark.slow

# No source includes torch/extension.h, which would take minutes.
MODULE = """#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", 0, -1, 0};
PyMODINIT_FUNC PyInit__C() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "value", VALUE);
  return module;
}
"""
KERNEL = "#include <cuda_runtime.h>\n__global__ void fill(float* x) { *x = FLT_MAX; }\n"
WITH_TORCH = """from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
extension = CUDAExtension("knn._C", ["module.cpp", "kernel.cu"], define_macros=[("VALUE", "1")])
setup(name="knn", ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
"""
NEEDS_KNN = """import os
from importlib.metadata import version
from setuptools import Extension, setup
version("knn")
extension = Extension("glue._C", ["module.cpp"], define_macros=[("VALUE", os.environ.get("GLUE", "2"))])
setup(name="glue", packages=["glue"], install_requires=["knn", "termcolor", "ATTRS".lower()], ext_modules=[extension])
"""
MAIN = (
    "import torch, termcolor, markupsafe, addict, attrs\nimport knn._C, glue._C\nprint(knn._C.value, glue._C.value)\n"
)
WITH_FETCHED = "import main, far, six; print(far.word, six.__version__)"
PLAIN = "from setuptools import setup\nsetup(name='far', py_modules=['far'])\n"
PATCH = "--- a/far.py\n+++ b/far.py\n@@ -1 +1 @@\n-word = 'old'\n+word = 'new'\n"


def statuses(ran):
    return {entry["name"]: entry["status"] for entry in ran.json["extensions"]}


def test_a_repository_runs_for_everyone(tmp_path):
    knn = repository(tmp_path / "knn", {"setup.py": WITH_TORCH, "module.cpp": MODULE, "kernel.cu": KERNEL})
    files = {"setup.py": NEEDS_KNN, "module.cpp": MODULE, "glue/__init__.py": ""}
    own = {f"glue/{name}": text for name, text in files.items()}
    requirements = "torch==1.10\nmarkupsafe==1.1.1\naddict\n"
    origin = repository(tmp_path / "origin", {**own, "main.py": MAIN, "requirements.txt": requirements})
    git(origin, "submodule", "add", knn.as_uri(), "submodules/knn")

    def run(*arguments, cwd, expect=0):
        return provision(*arguments, cwd=cwd, env={"PROVISION_WHEELS": tmp_path / "store"}, expect=expect)

    def clone(name):
        git(tmp_path, "clone", "--recursive", origin, name)
        return tmp_path / name

    stack = ("--cuda=12.9", "--torch=2.10", "--gpu=9.0")
    created = run("create", "--build", "--port", *stack, "--no-verify", "--json", cwd=origin)
    assert statuses(created) == {"knn": "built", "glue": "built"}
    assert created.json["entry_points"] == [{"path": "main.py", "status": "imports", "why": ""}]
    assert "requirement-relaxed" in created.causes and "import-unprovided" not in created.causes
    assert run("run", "python", "main.py", cwd=origin).stdout == "1 2\n"
    far = repository(tmp_path / "far.git", {"setup.py": PLAIN, "far.py": "word = 'old'\n"})
    listed = f'{{ git = "{far.as_uri()}", patches = ["far.diff"] }}, {{ archive = "six==1.16.0" }},'
    edit(write_tree(origin, {"far.diff": PATCH}) / "pixi.toml", "extensions = [", f"extensions = [{listed}")
    run("update", "--no-install", cwd=origin)
    git(origin, "add", "-A", "--", ".", ":!*.so")
    git(origin, "commit", "-m", "provision")
    shutil.rmtree(origin / ".pixi")

    mate, install = clone("teammate"), ("install", "--no-verify", "--json")
    assert statuses(run(*install, cwd=mate)) == {"far": "built", "six": "built", "knn": "stored", "glue": "stored"}
    current = dict.fromkeys(("far", "six", "knn", "glue"), "current")
    assert statuses(run(*install, cwd=mate)) == current
    edit(mate / "pixi.toml", 'path = "glue"', 'path = "glue", variables = { GLUE = "3" }')
    edit(mate / "submodules/knn/module.cpp", "#include", "#error broken\n#include")
    failed = run(*install, cwd=mate, expect=1)
    assert statuses(failed) == current | {"knn": "failed", "glue": "built"}
    git(mate / "submodules/knn", "checkout", ".")
    assert statuses(run("build", "--json", cwd=mate)) == current
    assert run("run", "python", "-c", WITH_FETCHED, cwd=mate).stdout == "1 3\nnew 1.16.0\n"
    run("remove", "far", "--no-verify", cwd=mate)
    assert "No module named 'far'" in run("run", "python", "-c", "import far", cwd=mate, expect=1).stderr
    shutil.rmtree(mate)

    alone = clone("alone")
    pixi, variables = get_pixi(project_in(alone).manifest).program, {**os.environ, "CONDA_OVERRIDE_CUDA": "12.9"}
    subprocess.run([pixi, "run", "build-extensions"], cwd=alone, env=variables, check=True)
    answer = subprocess.check_output([pixi, "run", "python", "-c", WITH_FETCHED], cwd=alone, env=variables)
    assert answer == b"1 2\nnew 1.16.0\n"
    shutil.rmtree(alone)
