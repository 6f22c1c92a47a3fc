"""`provision install` with nothing changed, against `pixi install --locked`, with five extensions and 50,000 files.

Usage: python benchmarks/repository.py [--cuda 12.9]

It makes a real stack in a temporary folder. One extension is the top folder, so every file lies within it.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from common import PROVISION, timed, verdict

from provisioner.pixi.runner import get_pixi
from provisioner.project.project import project_in

_MODULE = """#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", 0, -1, 0};
PyMODINIT_FUNC PyInit__C(void) { return PyModule_Create(&definition); }
"""
_SETUP = """from setuptools import Extension, setup
setup(name="{0}", packages=["{0}"], ext_modules=[Extension("{0}._C", ["module.c"])])
"""
_KINDS = {".py": "import json\nimport torch\n", ".h": "#pragma once\n", ".json": "{}\n", ".png": "", ".txt": "text\n"}


def write_repository(root: Path) -> None:
    folders = [root, *(root / "libs" / f"lib{number}" for number in range(4))]
    files = {root / "requirements.txt": "tqdm\n" + "".join(f"./libs/{folder.name}\n" for folder in folders[1:])}
    files[root / "train.py"] = "import torch, tqdm\nimport ops0._C, ops1._C, ops2._C, ops3._C, ops4._C\n"
    for number, folder in enumerate(folders):
        name = f"ops{number}"
        files |= {folder / "setup.py": _SETUP.format(name), folder / "module.c": _MODULE}
        files[folder / name / "__init__.py"] = ""
        for count in range(10_000):
            suffix = list(_KINDS)[count % len(_KINDS)]
            files[folder / "parts" / f"part{count // 100}" / f"file{count}{suffix}"] = _KINDS[suffix]
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", default="12.9")
    cuda = parser.parse_args().cuda
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "repository")
        os.environ.update(CONDA_OVERRIDE_CUDA=cuda, PROVISION_WHEELS=str(Path(scratch, "store")))
        write_repository(root)
        timed([*PROVISION, "create", "--build", "--cuda", cuda, "--gpu", "8.6", "--entry", "train.py"], root)
        report = json.loads(timed([*PROVISION, "install", "--json"], root)[1])
        statuses = [entry["status"] for entry in (*report["extensions"], *report["entry_points"])]
        if statuses != [*["current"] * 5, "imports"]:
            sys.exit(f"five extensions should be current and the script should import, and they are {statuses}")
        pixi = get_pixi(project_in(root).manifest).program
        # The two take turns, so that a busy moment costs both.
        pairs = [
            (timed([*PROVISION, "install"], root)[0], timed([pixi, "install", "--locked"], root)[0]) for _ in range(9)
        ]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    print(f"provision install {ours:.2f} s, pixi install --locked {theirs:.2f} s")
    return 0 if verdict("seconds more", ours - theirs, 1.5) else 1


if __name__ == "__main__":
    sys.exit(main())
