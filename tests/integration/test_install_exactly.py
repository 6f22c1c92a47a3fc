"""`install` after pip has been used in the environment."""

import shutil
import sys
from pathlib import Path

import pip
import pytest

from tests.support import conda
from tests.support.backend import plain_package
from tests.support.building import records
from tests.support.packages import SITE, Record, publish
from tests.support.packages_wheels import Wheel, publish_wheels
from tests.support.team import INSTALL, PREFIX, add_wheel, assert_whole
from tests.support.trees import write_tree

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def channels(channels, tmp_path_factory):
    folder = shutil.copytree(channels, tmp_path_factory.mktemp("more") / "channels")
    files = records("graphs", "3.7") | {"graphs/version.py": "__version__ = '3.7'\n"}
    files["graphs-3.7.dist-info/RECORD"] = "".join(f"{name},,\n" for name in files)
    in_site = {f"{SITE}/{name}": text for name, text in files.items()}
    publish(folder / "conda-forge/linux-64", [Record("graphs", "3.7", depends=("python",), files=in_site)])
    wheels = [
        Wheel("graphs", "3.2"),
        Wheel("graphs", "3.7"),
        Wheel("tiny", "1.0"),
        Wheel("stray", "1.0"),
        Wheel("wheel", "1.0"),
    ]
    publish_wheels(folder / "simple", [*wheels, Wheel("helper", "1.0", requires=("inner",)), Wheel("inner", "1.0")])
    return folder


@pytest.fixture
def user(user, tmp_path):
    """With a pip for the environment, since the generated package of that name is empty."""
    (write_tree(tmp_path, {"tools": None}) / "tools/pip").symlink_to(Path(pip.__file__).parent)
    user.env |= {"PYTHONPATH": f"{user.env['PYTHONPATH']}:{tmp_path}/tools", "PIP_CONFIG_FILE": "/dev/null"}
    user.env |= {"PIP_INDEX_URL": f"{user.mirror.url}simple", "PIP_FIND_LINKS": None, "PIP_EXTRA_INDEX_URL": None}
    return user


@pytest.fixture
def project(user, folder):
    python = f"{sys.version_info[0]}.{sys.version_info[1]}"
    user.provision("create", "--gpu=8.6", "--python", python, "--with", "graphs", "--no-install", cwd=folder, expect=0)
    return folder


def python(user, project, *words, prefix=PREFIX, **variables):
    return user.run(project / prefix / "bin/python", *words, cwd=user.home, **variables).strip()


def installed(project, prefix=PREFIX):
    return sorted(info.stem for info in (project / prefix / SITE).glob("*.dist-info"))


@pytest.mark.parametrize(
    "words",
    [
        "install graphs==3.2 stray",
        "install --ignore-installed graphs==3.2",
        "install --force-reinstall graphs==3.7",
        "uninstall --yes graphs",
    ],
)
def test_what_pip_did_to_a_conda_package_is_named_by_doctor_and_undone(user, project, words):
    user.provision(*INSTALL, cwd=project, expect=0)
    python(user, project, "-m", "pip", *words.split())
    assert "differs-from-lock" in user.provision("doctor", "--json", cwd=project).causes
    assert "graphs" in user.provision(*INSTALL, "--offline", cwd=project, expect=0).stderr
    assert installed(project) == ["graphs-3.7"] and not (project / PREFIX / SITE / "stray").exists()
    assert (project / PREFIX / SITE / "graphs/version.py").read_text() == "__version__ = '3.7'\n"
    assert_whole(project)
    assert "differs-from-lock" not in user.provision("doctor", "--json", cwd=project).causes
    assert "checking" not in user.provision(*INSTALL, cwd=project, expect=0).stderr


def test_another_file_of_a_locked_wheels_version_is_replaced(user, project):
    add_wheel(user, project, "tiny", "1.0")
    user.provision("update", "--no-verify", cwd=project, expect=0)
    python(user, project, "-m", "pip", "install", "--force-reinstall", "tiny")
    user.provision(*INSTALL, cwd=project, expect=0)
    assert python(user, project, "-c", "import tiny; print(tiny.__version__)") == "1.0"


def test_what_was_built_stays_with_its_requirements(user, project, tmp_path):
    write_tree(project / "ops", plain_package("ops", "helper"))
    user.provision("add", "--extension", "ops", "--no-verify", cwd=project, expect=0)
    user.provision(*INSTALL, cwd=project, expect=0)
    user.provision("build", write_tree(tmp_path / "once", plain_package("once")), cwd=project, expect=0)
    # As for a package from an archive, only provision's note says where it came from.
    (project / PREFIX / SITE / "once-1.0.dist-info/direct_url.json").unlink()
    python(user, project, "-m", "pip", "install", "stray", write_tree(tmp_path / "own", plain_package("own", "tiny")))
    before = installed(project)
    assert {"helper-1.0", "inner-1.0", "ops-1.0", "once-1.0", "own-1.0", "tiny-1.0"} < set(before)
    ran = user.provision(*INSTALL, "--json", cwd=project, expect=0)
    assert set(before) - set(installed(project)) == {"stray-1.0"}
    assert [extension["status"] for extension in ran.json["extensions"]] == ["current"]
    user.provision("remove", "ops", "--no-verify", cwd=project, expect=0)
    assert set(before) - set(installed(project)) == {"stray-1.0", "ops-1.0", "helper-1.0", "inner-1.0"}


def test_the_users_site_packages_do_not_stand_in_for_the_lock(user, project, tmp_path):
    user.provision(*INSTALL, cwd=project, expect=0)
    write_tree(tmp_path / "base" / SITE, {"mine.py": ""})
    code = "import importlib.util as util; print(util.find_spec('mine'))"
    assert python(user, project, "-c", code, PYTHONUSERBASE=tmp_path / "base") == "None"


def test_a_conda_environment_gets_the_locks_package_back_and_keeps_the_others(user, project):
    user.env |= conda.settings("micromamba", user.home)
    user.provision(*INSTALL, "--conda", "./env", cwd=project, expect=0)
    python(user, project, "-m", "pip", "install", "graphs==3.2", "stray", prefix="env")
    user.provision(*INSTALL, "--conda", "./env", cwd=project, expect=0)
    assert installed(project, "env") == ["graphs-3.7", "stray-1.0"]
