"""A Python to build for, with a real setuptools and C compiler. torch is a stand-in; tests/slow has the real one."""

import os
import subprocess
import venv
import zipfile
from importlib import metadata

from provisioner.extensions.builder import build
from provisioner.extensions.request import Options, destination
from provisioner.machine.environment import Environment
from provisioner.sources.extension import Extension, Folder
from tests.support.trees import write_tree

MODULE = """#include <Python.h>
%s
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", 0, -1, 0};
PyMODINIT_FUNC PyInit__C(void) {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "value", %s);
  return module;
}
"""


def package(*, name="ops", module="ops._C", value="1", top="", requires=(), script="", more=""):
    modules = f"[Extension({module!r}, ['m.c'], {more})]"
    setup = f"setup(name={name!r}, packages=[{name!r}], install_requires={list(requires)}, ext_modules={modules})"
    return {
        "setup.py": f"import os\nfrom setuptools import *\n{script}\n{setup}\n",
        f"{name}/__init__.py": "word = 'first'\n",
        "m.c": MODULE % (top, value),
    }


def records(name, version, *requires):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    info = f"{name}-{version}.dist-info"
    return {
        f"{name}/__init__.py": "",
        f"{info}/METADATA": "\n".join([*lines, *(f"Requires-Dist: {text}" for text in requires)]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": f"{name}/__init__.py,,",
    }


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "protocol.file.allow=always"]
    done = subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True)
    return done.stdout.strip()


def repository(folder, files):
    git(write_tree(folder, files), "init", "-q", "-b", "main")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "first")
    return folder


class Lab:
    """`own` makes it the user's own Python, and not a project's. Its index is the folder `wheels`."""

    def __init__(self, folder, monkeypatch, *, own=False):
        self.folder, self.warnings, self.prefix = folder, [], folder / "env"
        self.python, self.own = self.prefix / "bin/python", own
        venv.create(self.prefix, symlinks=True)
        [self.site] = self.prefix.glob("lib/python*/site-packages")
        write_tree(self.site, {**records("torch", "2.5.1"), "torch/version.py": "__version__ = '2.5.1'\ncuda = '12.4'"})
        (self.site / "torch/nn/__pycache__").mkdir(parents=True)
        setuptools = metadata.distribution("setuptools")
        for name in {file.parts[0] for file in setuptools.files}:
            (self.site / name).symlink_to(setuptools.locate_file(name))
        self.wheels = write_tree(folder, {"wheels": None}) / "wheels"
        # One for all labs, since pip is slow without it.
        (folder.parent / "bytecode").mkdir(exist_ok=True)
        (write_tree(folder, {"cache": None}) / "cache/bytecode").symlink_to(folder.parent / "bytecode")
        for name in [name for name in os.environ if name.startswith(("PIP_", "UV_", "PROVISION_"))]:
            monkeypatch.delenv(name)
        settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": self.wheels, "PIP_USER": 1}
        for name, value in {**settings, "PROVISION_CACHE_DIR": folder / "cache", "CFLAGS": "-O0"}.items():
            monkeypatch.setenv(name, str(value))

    def offer(self, name, version, *requires):
        with zipfile.ZipFile(self.wheels / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            for path, text in records(name, version, *requires).items():
                wheel.writestr(path, text)

    @property
    def environment(self):
        return Environment(python=self.python, variables=dict(os.environ), prefix=None if self.own else self.prefix)

    def options(self, root, **changes):
        return Options(root=root, logs=self.folder / "logs", **changes)

    def build(self, source, to=None, *, root=None, patches=(), **options):
        extension = Extension(
            source=Folder(str(source)) if isinstance(source, os.PathLike) else source, patches=patches
        )
        to = to or destination(extension)
        return build(
            self.environment, extension, to, self.options(root or self.folder, **options), self.warnings.extend
        )

    def evaluate(self, expression, cwd=None):
        """With nothing of the build in its variables."""
        code = f"import ops, ops._C; print({expression})"
        command = [self.python, "-B", "-c", code]
        return subprocess.run(command, cwd=cwd or self.folder, env={}, capture_output=True, text=True).stdout.strip()

    def installed(self):
        return sorted(info.stem for info in self.site.glob("*.dist-info") if not info.is_symlink())
