"""Reading wheels' names and metadata, and keeping mirrors out of a lock."""

import pytest
import rattler
from hypothesis import given
from hypothesis import strategies as st

from provisioner.errors import Unreachable
from provisioner.rules.packages import Package, judge_packages, wheel_cuda
from provisioner.rules.stack import Stack
from provisioner.sources.client import IndexClient
from provisioner.sources.index import Indexes, Source
from provisioner.sources.mirrors import addresses, show_sources, without_mirrors
from tests.support.mirror import Mirror
from tests.support.packages_wheels import LINUX, PADDING, Wheel, publish_wheels
from tests.support.trees import write_tree

MIRRORS = {
    "https://index.test/simple": ["http://u:p@mirror.test/py/simple/"],
    "https://b.test": ["http://mirror.test/b"],
}


@pytest.fixture
def served(tmp_path):
    publish_wheels(tmp_path / "served/simple", [Wheel("torch", "2.8.0", f"cp312-cp312-{LINUX}", ("sympy>=1",))])
    mirror = Mirror(tmp_path / "served")
    yield mirror
    mirror.stop()


def test_without_a_metadata_file_only_the_end_of_a_wheel_is_read_and_only_once(served, tmp_path, monkeypatch):
    from urllib3.response import HTTPResponse

    def client(offline=False):
        return IndexClient(lambda: Indexes(main=(Source(f"{served.url}simple"),)), offline=offline)

    monkeypatch.setenv("PIXI_CACHE_DIR", str(tmp_path / "cache"))

    with pytest.raises(Unreachable, match="not cached"):
        client(offline=True).wheels("torch")
    [wheel] = client().wheels("torch")
    sizes, read = [], HTTPResponse.read
    monkeypatch.setattr(HTTPResponse, "read", lambda *given, **more: sizes.append(read(*given, **more)) or sizes[-1])
    assert list(map(str, client().requirements(wheel))) == ["sympy>=1"]
    assert 0 < sum(map(len, sizes)) < PADDING / 2
    served.requests.clear()
    assert client(offline=True).wheels("torch") == [wheel]
    assert client().requirements(wheel)
    assert not served.requests


def test_a_mirror_of_only_a_part_of_a_channel_is_shown(caplog):
    config = rattler.Config.from_toml('[mirrors]\n"https://channel.test/c/linux-64" = ["http://part.test/"]\n')
    with caplog.at_level("INFO", logger="provisioner"):
        show_sources(["https://channel.test/c"], config, None)
    assert "using the mirror http://part.test/" in caplog.text


@given(st.lists(st.text("abc019%+_-", min_size=1, max_size=8), min_size=1, max_size=4).map("/".join))
def test_a_mirrors_address_in_a_lock_becomes_the_one_that_it_stands_for(path):
    for source in MIRRORS:
        [address] = addresses(f"{source}/{path}", MIRRORS)
        assert without_mirrors(f"- pypi: {address}\n", MIRRORS) == f"- pypi: {source}/{path}\n"
    beside = without_mirrors(f"- pypi: http://mirror.test/py/packages/{path}\n", MIRRORS)
    assert beside == f"- pypi: https://index.test/packages/{path}\n"


@pytest.mark.parametrize(
    ("wheels", "cuda"),
    [
        ({"torch": "2.10.0+cu126", "nvidia-cuda-runtime-cu12": "12.8.90"}, (12, 6)),
        ({"torch": "2.10.0", "nvidia-cuda-runtime-cu12": "12.8.90"}, (12, 8)),
        ({"torch": "2.11.0", "cuda-toolkit": "13.0.2", "nvidia-cuda-runtime": "13.0.96"}, (13, 0)),
        ({"torch": "2.10.0+cpu", "nvidia-cuda-runtime-cu12": "12.8.90"}, ()),
        ({"torch": "2.10.0"}, ()),
    ],
)
def test_the_cuda_of_a_locked_wheel(wheels, cuda):
    assert wheel_cuda(wheels) == cuda


@pytest.mark.parametrize(("torch", "warned"), [("2.5.1", True), ("2.7.1", False)])
def test_a_torchvision_wheel_of_the_old_abi_beside_condas_torch_is_warned_of(torch, warned):
    packages = {"pytorch": Package(name="pytorch", version=torch, build="cuda126_py312")}
    found = judge_packages(packages, {"torchvision": "0.20.1"}, Stack(platform="linux-64"))
    assert any("torchvision" in finding.summary for finding in found) == warned


def test_an_index_on_a_mirrors_server_keeps_its_address():
    lock = "- pypi: http://mirror.test/own/files/a.whl\n"
    assert without_mirrors(lock, MIRRORS, ["http://mirror.test/own/simple"]) == lock


def test_a_page_of_html_may_date_its_files(tmp_path):
    link = '<a href="torch-2.{0}-py3-none-any.whl" {1}>torch</a>'
    page = link.format(8, 'data-upload-time="2025-08-06T10:00:00.12Z"') + link.format(9, "")
    mirror = Mirror(write_tree(tmp_path, {"simple/torch/index.html": page}))
    files = IndexClient(lambda: Indexes(main=(Source(f"{mirror.url}simple"),)), offline=False).files("torch")
    mirror.stop()
    assert {str(file.release): file.uploaded and file.uploaded.year for file in files} == {"2.8": 2025, "2.9": None}
