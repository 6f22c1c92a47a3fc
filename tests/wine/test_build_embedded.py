"""The build path on Windows, for a Python with a ._pth file. cl.exe and link.exe are scripts, and torch a stand-in."""

import shutil
import zipfile

import pytest

from tests.support.building import records
from tests.support.trees import write_tree
from tests.support.wine import DRIVE_C, Project, win
from tests.wine.test_windows_activation_embedded import make_embedded, write_program

pytestmark = pytest.mark.wine

# What it "links" is a real extension module of the lab's Python.
LINK = r"""
import shutil, sys
shutil.copy(r"C:\py\DLLs\_zoneinfo.pyd", next(word[5:] for word in sys.argv if word.startswith("/OUT:")))
"""
# It lists its one header as a German cl does.
CL = r"""
import os, sys
if "/showIncludes" in sys.argv:
    sys.stderr.buffer.write(("Hinweis: Einlesen der Datei: " + os.path.abspath("../common/a.h") + "\r\n").encode("oem"))
"""
SETUP = """import neighbour, tool
from setuptools import Extension, setup
setup(name="ops", packages=["ops"], ext_modules=[Extension("ops._zoneinfo", ["m.c"], include_dirs=["../common"])])
"""
BUILD = """
import json, os, subprocess, sys
from pathlib import Path
from provisioner.extensions.builder import build
from provisioner.extensions.request import Editable, Options
from provisioner.sources.extension import Extension, Folder
from provisioner.machine.environment import Environment

environment, answers = Environment(python=Path(sys.argv[1]), variables=dict(os.environ)), []
for top in map(Path.cwd().joinpath, ["one", "one", "two", "two"]):
    if len(answers) == 3:
        (top / "common/a.h").write_text("changed")
    built = build(environment, Extension(source=Folder("ops")), Editable(), Options(root=top, logs=top), print)
    code = "import ops._zoneinfo as m; print(ascii(m.__file__))"
    answers.append([built.status, eval(subprocess.check_output([sys.argv[1], "-B", "-c", code], cwd=top))])
Path("answers.json").write_text(json.dumps(answers))
"""


def test_an_embedded_python_builds_with_tools_from_elsewhere_and_shares_the_store(tmp_path):
    project = Project(tmp_path, layout=None)
    embedded = make_embedded(tmp_path / "José UI" / "python_embeded")
    site = write_tree(embedded / "Lib/site-packages", {"torch/__init__.py": "", "torch/nn/__pycache__": None})
    for name in ("setuptools", "_distutils_hack"):
        (site / name).symlink_to(DRIVE_C / "site" / name)
    # The lab's setuptools passes for 83, since a later one would be replaced from an index.
    info = shutil.copytree(next((DRIVE_C / "site").glob("setuptools-*.dist-info")), site / "setuptools-83.dist-info")
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: setuptools\nVersion: 83\n")
    write_program(tmp_path / "tools/cl.exe", CL)
    write_program(tmp_path / "tools/link.exe", LINK)
    with zipfile.ZipFile(tmp_path / "tools/tool-1.0-py3-none-any.whl", "w") as wheel:
        for name, text in records("tool", "1.0").items():
            wheel.writestr(name, text)
    files = {"ops/setup.py": SETUP, "ops/neighbour.py": "", "ops/ops/__init__.py": "", "ops/m.c": "#include <a.h>"}
    files["ops/pyproject.toml"] = "[build-system]\nrequires = ['tool']"
    for top in ("one", "two"):
        write_tree(project.folder / top, files | {"common/a.h": ""})
    write_tree(project.folder, {"drive.py": BUILD})

    variables = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": win(tmp_path / "tools"), "DISTUTILS_USE_SDK": "1"}
    ran = project.cmd(
        r'C:\py\python.exe drive.py "%EMBEDDED%"',
        EMBEDDED=win(embedded / "python.exe"),
        PATH=rf"{win(tmp_path / 'tools')};C:\windows\system32;C:\py\Library\bin",
        PROVISION_CACHE_DIR=win(tmp_path / "cache"),
        **variables,
    )
    assert [status for status, _ in ran["answers"]] == ["built", "current", "stored", "built"]
    assert ran["answers"][2][1].startswith(win(project.folder / "two/ops/ops"))
    assert not list(site.glob("tool*"))
