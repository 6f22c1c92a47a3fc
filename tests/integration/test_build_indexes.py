"""What a build takes from indexes, with real pip: its sources, its requirements and its tools."""

import os
import shutil
import sys
from functools import partial

import pytest

from provisioner.errors import CheckFailed, NetworkOrDisk
from provisioner.sources.extension import Archive
from provisioner.workflows.indexes import python_indexes
from tests.support.building import Lab, package
from tests.support.mirror import Mirror
from tests.support.packages_wheels import Wheel, publish_archive, publish_wheels
from tests.support.trees import write_tree

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc on Linux"),
]

TOOLS = '[build-system]\nrequires = ["acme-tool"]\nbuild-backend = "setuptools.build_meta"'
OPS = package(value="7", requires=["acme"], script="from acme_tool.version import __version__ as v; assert v == '1.0'")


@pytest.fixture
def public(tmp_path):
    names = ("acme", "acme-core", "acme-tool", "plain")
    publish_wheels(tmp_path / "public/simple", [Wheel(name, "99.0") for name in names])
    publish_archive(tmp_path / "public/simple", "ops", "99.0", package(value="99"))
    served = Mirror(tmp_path / "public")
    yield served
    served.stop()


@pytest.fixture
def private(tmp_path):
    wheels = [Wheel("acme", "1.0", requires=("acme-core", "plain")), Wheel("acme-core", "1.0")]
    publish_wheels(tmp_path / "private/simple", [*wheels, Wheel("acme-tool", "1.0")])
    publish_archive(tmp_path / "private/simple", "ops", "1.0", OPS | {"pyproject.toml": TOOLS})
    served = Mirror(tmp_path / "private")
    served.login, served.index = "me:hunter2", f"{served.url}simple".replace("//", "//me:hunter2@")
    yield served
    served.stop()


@pytest.fixture
def lab(tmp_path, monkeypatch, public):
    made = Lab(tmp_path, monkeypatch, own=True)
    for name in ("PIP_NO_INDEX", "PIP_FIND_LINKS"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_INDEX_URL", f"{public.url}simple")
    monkeypatch.setenv("PIXI_CACHE_DIR", str(tmp_path / "pixi-cache"))
    monkeypatch.setenv("UV_CONFIG_FILE", os.devnull)
    monkeypatch.chdir(tmp_path)
    return made


def build(lab, source, built=()):
    return lab.build(source, prefix=lab.prefix, indexes=partial(python_indexes, lab.prefix, built))


def asked_publicly(public):
    return [path for path in public.requests if "acme" in path or "ops" in path]


@pytest.mark.parametrize(
    ("name", "text"),
    [("env/pip.conf", "[global]\nextra-index-url = {}"), ("uv.toml", '[[index]]\nurl = "{}"')],
)
def test_sources_requirements_and_tools_come_from_the_private_index(lab, public, private, monkeypatch, name, text):
    if name == "env/pip.conf":
        # os.devnull would turn off every file. An empty one turns off only the user's.
        monkeypatch.setenv("PIP_CONFIG_FILE", str(write_tree(lab.folder, {"empty": ""}) / "empty"))
    write_tree(lab.folder, {name: text.format(private.index)})
    built = build(lab, Archive("ops"))
    assert lab.evaluate("ops._C.value") == "7" and not asked_publicly(public)
    assert {"acme-1.0", "acme_core-1.0", "plain-99.0"} <= set(lab.installed())
    assert "hunter2" not in built.log.read_text()
    assert not any(b"hunter2" in path.read_bytes() for path in lab.site.glob("*.dist-info/*") if path.is_file())


def test_pip_gets_a_login_that_only_pixi_has_stored(lab, private, monkeypatch):
    stored = '{"127.0.0.1": {"BasicHTTP": {"username": "me", "password": "hunter2"}}}'
    monkeypatch.setenv("RATTLER_AUTH_FILE", str(write_tree(lab.folder, {"logins": stored}) / "logins"))
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{private.url}simple")
    built = build(lab, write_tree(lab.folder / "ops", package(requires=["acme-core"])))
    assert "acme_core-1.0" in lab.installed() and "hunter2" not in built.log.read_text()


def test_a_private_index_that_fails_for_a_deeper_requirement_stops_pip(lab, public, private):
    files = package(requires=["acme"]) | {"requirements.txt": f"--extra-index-url {private.index}"}
    ops, before = write_tree(lab.folder / "ops", files), lab.installed()
    private.faults["/acme-core/"] = 503
    with pytest.raises(NetworkOrDisk, match="cannot read"):
        build(lab, ops, [ops])
    assert lab.installed() == before and not asked_publicly(public)


@pytest.mark.parametrize("file", ["ops-1.0.tar.gz", "acme_tool-1.0"])
def test_a_file_that_differs_from_its_page_is_refused(lab, private, monkeypatch, file):
    monkeypatch.setenv("UV_INDEX", f"ours={private.index}")
    private.faults[file] = "corrupt"
    with pytest.raises(CheckFailed) as refusal:
        build(lab, Archive("ops"))
    assert refusal.value.findings[0].cause == "hash-mismatch"
