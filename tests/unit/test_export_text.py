from types import SimpleNamespace

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from provisioner.errors import BadInput
from provisioner.exports.conda import scalar
from provisioner.install.downloads import mirrored
from provisioner.pixi.lock import Wheel
from provisioner.project.locked import in_install_order
from provisioner.project.pypi import public_url, requirements
from provisioner.rules.packages import Package


@settings(derandomize=True)
@given(st.text() | st.text("aN1.: #*!-,|=\n"))
@example("No")
@example("1.10")
@example("a: b")
def test_any_text_stays_text_in_yaml(text):
    assert yaml.safe_load(f"key:\n  - {scalar(text)}\n") == {"key": [text]}


def test_python_is_linked_before_what_needs_it():
    needs = {"a": ("pip >=1", "__glibc"), "pip": ("python",), "python": ("pip", "zlib 1.*"), "zlib": ()}
    packages = {name: Package(name=name, version="1", build="0", depends=some) for name, some in needs.items()}
    assert [each.name for each in in_install_order(packages)] == ["zlib", "python", "pip", "a"]


def test_a_mirror_takes_whole_parts_of_a_path():
    mirrors = {"https://a.invalid/c": ["oci://b.invalid", "https://b.invalid/m/"]}
    assert mirrored("https://a.invalid/c/noarch/x.conda", mirrors) == "https://b.invalid/m/noarch/x.conda"
    assert mirrored("https://a.invalid/cc/noarch/x.conda", mirrors) == "https://a.invalid/cc/noarch/x.conda"


def test_no_credential_is_exported():
    assert public_url("https://me:secret@a.invalid/x.whl") == "https://a.invalid/x.whl"
    assert public_url("git+ssh://git@a.invalid/x.git") == "git+ssh://git@a.invalid/x.git"
    with pytest.raises(BadInput) as refused:
        public_url("https://a.invalid/x.whl?token=secret")
    assert "secret" not in str(refused.value.findings)


@pytest.mark.parametrize(
    ("location", "options", "line"),
    [
        ("https://a.invalid/x.whl", {}, "x==1.0"),
        ("https://a.invalid/x.whl", {"index-url": "https://a.invalid"}, "x @ https://a.invalid/x.whl#sha256=ab"),
        ("direct+https://a.invalid/x.whl", {}, "x @ https://a.invalid/x.whl#sha256=ab"),
        ("git+https://a.invalid/x?subdirectory=s&branch=b#c0", {}, "x @ git+https://a.invalid/x@c0#subdirectory=s"),
    ],
)
def test_a_pypi_package_goes_by_name_only_on_the_default_index(location, options, line):
    locked = SimpleNamespace(
        manifest=SimpleNamespace(user_features=lambda: [{"pypi-options": options}], workspace={}, feature={}),
        lock=SimpleNamespace(wheels={"win-64": {"X": Wheel(name="X", version="1.0", location=location, sha256="ab")}}),
    )
    assert [each.pinned for each in requirements(locked, "win-64")] == [line]
