"""Locks and answers in the forms of pixi 0.71 and newer, which a script gives on top of the real pixi."""

import os
import re
import shutil
import sys

import pytest
import tomlkit

from provisioner.pixi.lock import read_lock
from provisioner.pixi.runner import Pixi, pixi_version
from provisioner.pixi.text import NAME_MAP
from tests.support.mirror import committed_files
from tests.support.team import INSTALL, append, edit

pytest_plugins = ["tests.support.team"]

ENTRY = "- name: {name}\n  subdir: linux-64\n  virtual-packages:\n  - {needs}\n  - __unix=0=0\n"
NEWER_PIXI = """#!/bin/sh
case "$*" in
    --version) echo pixi {version} ;;
    list*--json*) echo 'WARN the `[system-requirements]` table is deprecated' >&2; echo '[]' ;;
    list*) echo "Error: No packages found in 'default' environment for 'linux-64' platform." >&2; exit 1 ;;
    *) exit 9 ;;
esac
"""


@pytest.fixture
def named(clone):
    """The project as a newer pixi locks it."""
    lock = clone / "pixi.lock"
    text = re.sub(
        r"- name: linux-64\n|- name: p1\n(  .*\n)+", ENTRY.format(name="p1", needs="__cuda=12"), lock.read_text()
    )
    lock.write_text(text.replace("      linux-64:\n", "      p1:\n"))
    return clone


def only_pixi(user, program, version):
    program.parent.mkdir(parents=True, exist_ok=True)
    program.write_text(NEWER_PIXI.format(version=version))
    program.chmod(0o755)
    others = [folder for folder in os.environ["PATH"].split(os.pathsep) if not os.path.exists(f"{folder}/pixi")]
    user.env["PATH"] = os.pathsep.join([str(user.home / "bin"), *others])


@pytest.mark.parametrize("place", ["bin/pixi", "provision/pixi/pixi"])
def test_a_newer_pixi_passes_its_own_lock_and_an_older_one_is_not_used_on_it(user, named, place):
    only_pixi(user, user.home / place, "0.77.0")
    assert user.provision("check", "--json", cwd=named, expect=0).causes == []

    only_pixi(user, user.home / place, "0.69.0")
    before = committed_files(named)
    (skipped,) = user.provision("check", "--json", cwd=named, expect=0).json["findings"]
    assert "pixi 0.72.2 or newer" in skipped["summary"]
    for words in (INSTALL, ("update", "--no-install")):
        refused = user.provision(*words, "--json", cwd=named, expect=4)
        assert (refused.causes, "0.72.2" in refused.stderr) == (["pixi-missing"], True)
    assert committed_files(named) == before


def test_of_two_entries_for_a_platform_the_one_with_cuda_is_taken_and_check_says_so(user, named):
    whole = read_lock(named / "pixi.lock").packages
    edit(named / "pixi.lock", "- name: p1\n", ENTRY.format(name="a-cpu", needs="__glibc=2.28") + "- name: p1\n")
    edit(
        named / "pixi.lock",
        "      p1:\n",
        f"      a-cpu:\n      - conda: {whole['linux-64']['ninja'].url}\n      p1:\n",
    )
    assert read_lock(named / "pixi.lock").packages == whole
    assert "repeated-platform" in user.provision("check", "--json", cwd=named, expect=0).causes


def test_a_manifest_in_toml_1_1_is_read(user, clone):
    if pixi_version(user.pixi_program) < (0, 69):
        pytest.skip("needs a pixi that reads such tables")
    edit(clone / "pixi.toml", "[environments]", '[dependencies]\ntqdm = {\n  version = "*",\n}\n\n[environments]')
    user.provision("update", "--no-install", cwd=clone, expect=0)
    assert "tqdm" in read_lock(clone / "pixi.lock").packages["linux-64"]


def test_the_caches_are_looked_for_where_pixi_puts_them(user, clone):
    """pixi ignores `conda-packages` when it installs."""
    user.env |= {"PIXI_CACHE_DIR": None, "XDG_CACHE_HOME": user.home / "cache"}
    append(user.config, f'[cache]\nroot = "{user.home}/root"\nconda-packages = "{user.home}/packages"\n')
    user.provision(*INSTALL, cwd=clone, expect=0)
    assert list(user.home.glob("root/pkgs/ninja-*/"))
    shutil.rmtree(clone / ".pixi")
    user.provision(*INSTALL, "--offline", cwd=clone, expect=0)


@pytest.mark.parametrize(("version", "modes"), [((0, 69), 0), ((0, 77), 1)])
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_newer_pixi_locks_with_our_name_map_alone_and_an_edit_meanwhile_is_kept(tmp_path, version, modes):
    manifest, program = tmp_path / "pixi.toml", tmp_path / "pixi"
    manifest.write_text(text := f'[workspace]\nconda-pypi-map = {{ conda-forge = "{NAME_MAP}" }}\n')
    program.write_text('#!/bin/sh\ncat "$3"\necho "# saved" >>"$3"\n')
    program.chmod(0o755)
    seen = tomlkit.parse(Pixi(program, manifest, version).run("lock", "--no-install"))
    table = {"location": NAME_MAP, "mapping-mode": "replace"}
    assert seen["workspace"]["conda-pypi-map"] == {"conda-forge": table if modes else NAME_MAP}
    assert manifest.read_text() == f"{text}# saved\n"
