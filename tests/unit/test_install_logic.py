"""Which changes end a verification, and how a download's progress is measured."""

import json
import os
from types import SimpleNamespace

import pytest

from provisioner.install import verified
from provisioner.install.downloads import UNPACKED_WHEEL, Caches, Download
from provisioner.install.sizes import DownloadMeter
from provisioner.pixi.lock import Lock, Wheel
from provisioner.portable.plan import host_platform
from provisioner.project.project import Project
from provisioner.project.pypi import LockedRequirement
from tests.support.trees import write_tree

SITE = "lib/python3.12/site-packages"
PLUGIN = {f"{SITE}/new-1.dist-info/entry_points.txt": "[setuptools.finalize_distribution_options]\nnew = new:run\n"}


class Installed:
    """An environment with torch in it, which has passed."""

    def __init__(self, folder):
        self.prefix, self.wheels, self.environment = folder / "env", {}, SimpleNamespace(variables={})
        lock = Lock(channels=(), packages={}, wheels={host_platform(): self.wheels})
        self.locked = SimpleNamespace(project=Project(folder / "pixi.toml"), lock=lock)
        self.add_conda("pytorch", {f"{SITE}/torch/__init__.py": ""})
        self.add_wheel("sympy", {f"{SITE}/sympy.py": ""})
        verified.note_verified(self.locked, self.prefix, self.environment)

    def add_conda(self, name, files):
        write_tree(self.prefix, files | {f"conda-meta/{name}-1-0.json": json.dumps({"files": list(files)})})

    def add_wheel(self, name, files, sha256=""):
        record = "".join(f"{os.path.relpath(file, SITE)},,\n" for file in files)
        write_tree(self.prefix, files | {f"{SITE}/{name}-1.dist-info/RECORD": record})
        self.wheels[name] = Wheel(name=name, version="1", location=name, sha256=sha256)

    @property
    def is_verified(self):
        return verified.is_verified(self.locked, self.prefix, self.environment)


@pytest.mark.parametrize("add", [Installed.add_conda, Installed.add_wheel])
@pytest.mark.parametrize(
    ("more", "holds"),
    [
        ({"bin/new": "", "share/man/new.1": ""}, True),
        ({f"{SITE}/new-1.dist-info/entry_points.txt": "[console_scripts]\nnew = new:run\n"}, True),
        (PLUGIN, False),
        *(({f"{SITE}/{file}": ""}, False) for file in ("new/_C.so", "new.pth", "sitecustomize.py", "nvidia/x.h")),
        *(({file: ""}, False) for file in ("bin/ninja", "include/cuda.h", "etc/conda/activate.d/new.sh")),
    ],
)
def test_only_a_pure_python_package_can_be_added_without_verifying(tmp_path, add, more, holds):
    installed = Installed(tmp_path)
    add(installed, "new", {f"{SITE}/new/__init__.py": ""} | more)
    assert installed.is_verified == holds


@pytest.mark.parametrize(
    "change",
    [
        lambda installed: installed.add_wheel("sympy", {f"{SITE}/sympy.py": ""}, sha256="another"),
        lambda installed: installed.wheels.clear(),
        lambda installed: installed.add_wheel("pytorch", {f"{SITE}/other.py": ""}),
        lambda installed: os.utime(installed.prefix / "conda-meta/pytorch-1-0.json", (1, 1)),
        lambda installed: installed.environment.variables.update(CC="clang"),
        lambda installed: write_tree(installed.prefix.parent, {".provision/stack.json": "{}"}),
    ],
)
def test_a_change_to_what_was_verified_ends_the_pass(tmp_path, change):
    installed = Installed(tmp_path)
    assert installed.is_verified
    change(installed)
    assert not installed.is_verified


def test_progress_counts_finished_wheels_and_those_being_unpacked(tmp_path):
    wheels = [
        LockedRequirement(name=name, version="1", url=f"https://index.invalid/{name}-1-py3-none-any.whl")
        for name in "ab"
    ]
    write_tree(tmp_path, {".tmpOld/file": "x" * 999})
    meter = DownloadMeter([Download(wheel, 1000) for wheel in wheels], Caches(tmp_path / "pkgs", tmp_path))
    write_tree(tmp_path, {"wheels-v5/pypi/a/1-py3-none-any.http": "", ".tmpNew/file": "x" * 850})
    assert meter.bytes_done(os.getpid()) == pytest.approx(1000 + 850 / UNPACKED_WHEEL)
