"""Which imports a repository lacks, and the advice on them."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from provisioner.requirements.names import is_part_of_python
from provisioner.rules.known_packages import is_standard, known_packages
from provisioner.rules.tables import table
from provisioner.scan.imports import Code
from provisioner.scan.tree import Tree
from provisioner.workflows.imports import import_findings, missing_imports
from tests.support.cli import linux_only
from tests.support.trees import write_tree

MAIN = "\nif __name__ == '__main__':\n  pass"


def test_only_imports_that_surely_run_and_that_the_repository_lacks(tmp_path):
    files = {
        "train.py": "import cv2, utils.io\nfrom . import x\ntry:\n  import wandb\nexcept ImportError: pass\n"
        "def f():\n  import late\n",
        "utils/io.py": "from PIL import Image\nimport cv2\nimport train",
        "tests/test_x.py": "import pytest",
        "old.py": "print 'x'",
    }
    tree, remembered = Tree(write_tree(tmp_path, files)), {"train.py": [[1, 2], {"stale": 1}]}
    found = [(found.module, found.place) for found in Code(tree, remembered).outside_imports()]
    assert found == [("cv2", "train.py:1"), ("PIL", "utils/io.py:1")]
    write_tree(tmp_path, {"train.py": "import yaml"})
    assert [found.module for found in Code(tree, remembered).outside_imports()] == ["yaml", "PIL", "cv2"]


@pytest.mark.parametrize(
    "files",
    [
        {"train.py": "import lpips", "losses/lpips.py": ""},
        {"train.py": "import lpips", "lpips.txt": "", "lpips.yaml": ""},
        {"train.py": "import lpips\nlpips.LPIPS", "lpips/run-1/log.py": ""},
        {"train.py": "from lpips import LPIPS", "lpips/setup.py": "", "lpips/lpips/__init__.py": "LPIPS = 1"},
        {"train.py": "import losses.lpips", "losses/lpips.py": "import lpips"},
        {"train.py": "from losses import all", "losses/all.py": "import lpips", "losses/lpips.py": MAIN},
        {"train.py": "import sys\nsys.path.append('core')\nimport lpips", "losses/lpips.py": "", "core/a.py": ""},
        {"train.py": "import lpips", "lpips.py": ""},
        {"train.py": "from lpips.net import *", "lpips/net.py": ""},
        {"train.py": "import sys\nsys.path.append('core')\nimport lpips", "core/lpips.py": "", "core/__init__.py": ""},
        {
            "tools/train.py": "import paths, lpips",
            "tools/paths.py": "import os, sys\nlib = os.path.join(__file__, '../../lib')\n"
            "sys.path.insert(0, os.path.normpath(lib))",
            "lib/lpips/__init__.py": "",
        },
        {"tools/train.py": "import nets.a", "tools/nets/a.py": "import lpips", "tools/lpips.py": ""},
        {"app/train.py": f"import lpips{MAIN}", "app/__init__.py": "", "app/lpips.py": ""},
    ],
)
def test_an_import_is_missing_exactly_where_python_fails(tmp_path, files):
    script = next(iter(files))
    ran = subprocess.run([sys.executable, "-BS", script], cwd=write_tree(tmp_path, files), capture_output=True)
    assert ("lpips" in [found.module for found in Code(Tree(tmp_path), {}).outside_imports()]) == bool(ran.returncode)


def test_every_file_is_read_up_to_a_limit_that_is_named(tmp_path, monkeypatch, caplog):
    write_tree(tmp_path, {f"a/{number}.py": "" for number in range(2000)} | {"a/deep/last.py": "import lpips"})
    assert [found.module for found in Code(Tree(tmp_path), {}).outside_imports()] == ["lpips"]
    monkeypatch.setattr("provisioner.scan.imports.MAX_ENTRIES", 5)
    assert not Code(Tree(tmp_path), {}).outside_imports()
    assert "the shallowest 5 files" in caplog.text


@linux_only
def test_the_environments_python_says_what_its_standard_library_holds(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdlib_module_names", {"removed_since"})
    root = write_tree(tmp_path / "repo", {"train.py": "import json, removed_since, __main__"})
    (write_tree(tmp_path / "env", {"bin": None}) / "bin/python").symlink_to(Path(sys.executable).resolve())
    locked = SimpleNamespace(project=SimpleNamespace(root=root), settings=SimpleNamespace(extensions=()))
    assert missing_imports(locked, tmp_path / "env") == {"removed_since": "train.py:1"}


def test_a_requirement_is_part_of_python_only_in_the_releases_that_have_it():
    pythons = [(3, 10, 4), (3, 11), (3, 12), (3, 13, 1)]
    assert [is_part_of_python("tomllib", python) for python in pythons] == [False, True, True, True]
    assert [is_part_of_python("chunk", python) for python in pythons] == [True, True, True, False]
    for module in (module for modules in table("python")["standard"].values() for module in modules):
        assert is_standard(module, sys.version_info[:2]) == (module in sys.stdlib_module_names), module


def test_only_checked_names_are_put_in_a_command():
    unknown = ["networks", "depth_anything_v2", "diff_gaussian_rasterization", "boundary_iou", "imp"]
    (finding,) = import_findings(dict.fromkeys(["cv2", *unknown, "spconv", "tensorboardX"], "a.py:1"), known_packages())
    *commands, others = finding.fix.splitlines()
    assert commands == ["provision add --pypi opencv-python tensorboardx", "provision add spconv"]
    assert all(module in others for module in unknown)
    assert "provision" not in import_findings(dict.fromkeys(unknown, "a.py:1"), known_packages())[0].fix
