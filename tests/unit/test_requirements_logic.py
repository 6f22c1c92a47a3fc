import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet

from provisioner.requirements.conda import conda_version, pip_version, spec_of
from provisioner.requirements.names import looser_limits
from provisioner.resolve.consent import address_of
from provisioner.rules.stack import is_stack_package
from provisioner.rules.versions import dotted


@pytest.mark.parametrize(
    ("limits", "steps"),
    [
        ("==1.19.2", [">=1.19.2,<2", ">=1.19.2", ""]),
        ("1.19.*", [">=1.19,<2", ">=1.19", ""]),
        ("==0.0.20+cu118", [">=0.0.20,<1", ">=0.0.20", ""]),
        ("<1.19,>=1.16", [">=1.16,<2", ">=1.16", ""]),
        (">=1.19,<2", [">=1.19", ""]),
        (">=1.19", [""]),
        ("<7", [""]),
        ("", []),
    ],
)
def test_a_pin_gives_way_step_by_step(limits, steps):
    assert looser_limits(limits) == steps


releases = st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(0, 1)).map(dotted)
limits = st.lists(
    st.tuples(st.sampled_from(["==", ">=", "<=", "<", ">", "~=", "!="]), releases).map("".join), max_size=3
)


@given(limits.map(",".join))
def test_relaxing_ends(text):
    for _ in range(4):
        text = next(iter(looser_limits(text)), "")
    assert text == ""


@given(limits.map(",".join), releases)
def test_conda_reads_pips_limits_as_pip_does(text, release):
    assert spec_of("x", text).allows(release) == SpecifierSet(text).contains(release)


@pytest.mark.parametrize(
    ("stated", "in_conda", "in_pip"),
    [
        ("=1.2.3=py37_0", "1.2.3.*", "==1.2.3.*"),
        (">=1, <2", ">=1,<2", ">=1,<2"),
        ("1.*|2.*", "1.*|2.*", ""),
        ("", "", ""),
    ],
)
def test_a_conda_version_loses_its_build(stated, in_conda, in_pip):
    assert conda_version("x", stated) == in_conda
    assert pip_version(in_conda) == in_pip


def test_only_the_stack_is_ours():
    assert all(
        is_stack_package(name, "pypi") for name in ("torch", "nvidia-cublas-cu12", "nvidia-cuda-runtime-cu11", "triton")
    )
    assert all(
        is_stack_package(name, "conda") for name in ("cudatoolkit-dev", "gxx_linux-64", "pytorch-cuda", "_libgcc_mutex")
    )
    assert not any(is_stack_package(name, "pypi") for name in ("torchmetrics", "nvidia-ml-py", "pytorch-lightning"))
    assert not any(is_stack_package(name, "conda") for name in ("pytorch3d", "cuda-python", "python-dateutil", "vcrpy"))


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("https://me:SECRET@x.example/simple/", "https://x.example/simple"),
        ("git+https://${TOKEN}@x.example/a.git@v1#egg=a", "git+https://x.example/a.git@v1"),
        ("https://x.example/a.whl?token=SECRET", "https://x.example/a.whl"),
        ("git+ssh://git@x.example/a.git@v1#egg=a", "git+ssh://git@x.example/a.git@v1"),
        ("git+ssh://me:SECRET@x.example/a.git", "git+ssh://me@x.example/a.git"),
    ],
)
def test_an_address_holds_no_credential(url, address):
    assert address_of(url) == address
