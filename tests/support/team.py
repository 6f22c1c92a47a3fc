"""A project that one person has created, made once and copied for each test. Load it with `pytest_plugins`.

PYTEST_DONT_REWRITE, since tests import it before pytest does.
"""

import base64
import hashlib
import shutil
import zipfile
from pathlib import Path

import pytest

from tests.support.mirror import Mirror, User

CREATE = ("create", "--cuda", "12.9", "--gpu", "8.6")
INSTALL = ("install", "--no-verify")
PREFIX = Path(".pixi/envs/default")


def authored(folder, channels, pixi_program, *commands):
    """The project that someone else's commands have locked."""
    mirror = Mirror(channels)
    author = User(folder / "home", mirror, pixi_program)
    for command in commands:
        author.provision(*command, "--no-install", folder / "project", cwd=folder, expect=0)
    mirror.stop()
    return folder / "project"


def cloned(project, place):
    """The committed files, at another path."""
    return shutil.copytree(project, place, ignore=shutil.ignore_patterns(".pixi"))


@pytest.fixture(scope="session")
def origin(tmp_path_factory, channels, pixi_program):
    return authored(tmp_path_factory.mktemp("origin"), channels, pixi_program, CREATE)


@pytest.fixture
def clone(origin, tmp_path):
    return cloned(origin, tmp_path / "project")


@pytest.fixture
def onboarded(user, clone):
    user.provision(*INSTALL, cwd=clone, expect=0)
    return clone


def edit(path, old, new):
    content = path.read_bytes()
    assert old.encode() in content, f"{path.name} has no {old}"
    path.write_bytes(content.replace(old.encode(), new.encode()))


def append(path, text):
    path.write_bytes(path.read_bytes() + text.encode())


def assert_whole(project):
    """Every package of the lock, and no other, is installed with its own files."""
    from provisioner.install.repair import damaged_packages
    from provisioner.pixi.lock import read_lock
    from provisioner.portable.plan import host_platform
    from provisioner.project.project import project_in

    locked = read_lock(project_in(project).lock).packages[host_platform()].values()
    installed = {path.stem for path in (project / PREFIX / "conda-meta").glob("*.json")}
    assert installed == {f"{each.name}-{each.version}-{each.build}" for each in locked}
    assert damaged_packages(project / PREFIX, read_contents=True) == {}
    assert not (project / ".pixi/provision/installing").exists()


def add_wheel(user, project, name, version):
    """Depend on a PyPI package that lies in the project, with the mirror as an empty index and no mapping service."""
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}/__init__.py": f"__version__ = '{version}'\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    digests = {path: base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()) for path, text in files.items()}
    rows = [f"{path},sha256={digests[path].decode().rstrip('=')},{len(text)}\n" for path, text in files.items()]
    (project / "wheels").mkdir()
    with zipfile.ZipFile(project / "wheels" / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in (files | {f"{info}/RECORD": "".join(rows) + f"{info}/RECORD,,\n"}).items():
            wheel.writestr(path, text)
    (project / "map.json").write_text('{"pip": "pip"}')
    edit(project / "pixi.toml", "[workspace]\n", '[workspace]\nconda-pypi-map = { conda-forge = "map.json" }\n')
    options = f'[pypi-options]\nindex-url = "{user.mirror.url}simple"\nfind-links = [{{ path = "wheels" }}]\n'
    append(project / "pixi.toml", f'\n{options}\n[pypi-dependencies]\n{name} = "*"\n')


def add_source_package(user, project):
    """Depend on a folder whose metadata only its build script knows. Gives a file that the script makes."""
    add_wheel(user, project, "tiny", "1.0")
    source, ran = project / "sub", project.parent / "ran"
    source.mkdir()
    (source / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    (source / "backend.py").write_text(
        f"import pathlib\npathlib.Path({str(ran)!r}).touch()\n"
        "def prepare_metadata_for_build_editable(folder, config_settings=None):\n"
        "    info = pathlib.Path(folder, 'sub-1.dist-info')\n"
        "    info.mkdir()\n"
        "    (info / 'METADATA').write_text('Metadata-Version: 2.1\\nName: sub\\nVersion: 1\\n')\n"
        "    return info.name\n"
        "prepare_metadata_for_build_wheel = prepare_metadata_for_build_editable\n"
    )
    append(project / "pixi.toml", 'sub = { path = "sub", editable = true }\n')
    return ran
