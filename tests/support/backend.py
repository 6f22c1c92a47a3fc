"""A package that builds in the generated environments, which have no compiler and no setuptools."""

_BACKEND = """import zipfile
from pathlib import Path


def build_wheel(folder, config_settings=None, metadata_directory=None):
    info, wheel = "{name}-1.0.dist-info", "{name}-1.0-py3-none-any.whl"
    files = {{
        **{{path.as_posix(): path.read_bytes() for path in Path("{name}").glob("*.*")}},
        info + "/METADATA": {metadata!r},
        info + "/WHEEL": "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n",
    }}
    files[info + "/RECORD"] = "".join(name + ",,\\n" for name in (*files, info + "/RECORD"))
    with zipfile.ZipFile(Path(folder, wheel), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return wheel
"""


def plain_package(name, *requires):
    """Its files. Only the built wheel says what it requires."""
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"
    metadata += "".join(f"Requires-Dist: {text}\n" for text in requires)
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    return {
        "pyproject.toml": f'{system}\n[project]\nname = "{name}"\nversion = "1.0"\ndynamic = ["dependencies"]\n',
        "backend.py": _BACKEND.format(name=name, metadata=metadata),
        f"{name}/__init__.py": "value = 7\n",
    }


_MODULE = """#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", "kernel for " GPUS, -1, 0};
PyMODINIT_FUNC PyInit__C(void) { return PyModule_Create(&definition); }
"""


def compiled_package(name, *, tools=(), init="from . import _C\n"):
    """A package whose module's __doc__ names the GPUs that it was built for. The machine's gcc compiles it."""
    script = f"""import os
from setuptools import Extension, setup
os.environ.update(CC="/usr/bin/gcc", LDSHARED="/usr/bin/gcc -shared")
{"".join(f"import {tool}; " for tool in tools)}gpus = [("GPUS", '"%s"' % os.environ["TORCH_CUDA_ARCH_LIST"])]
modules = [Extension("{name}._C", ["m.c"], define_macros=gpus)]
setup(name="{name}", version="1.0", packages=["{name}"], ext_modules=modules)
"""
    system = f"[build-system]\nrequires = {['setuptools>=70.1', *tools]!r}\nbuild-backend = 'setuptools.build_meta'\n"
    return {"setup.py": script, "pyproject.toml": system, "m.c": _MODULE, f"{name}/__init__.py": init}
