"""The catalogue, what a name means on a stack, and whether a binary fits one."""

import re
from collections import Counter
from dataclasses import fields, replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version as Release

from provisioner.errors import BadInput
from provisioner.rules import known_packages as known
from provisioner.rules.binary_fit import BinaryFacts, Host, binaries_misfit, label_misfit
from provisioner.rules.known_packages import KnownPackage, KnownPackages, check_row
from provisioner.rules.stack import Gpu, Stack
from provisioner.rules.tables import table
from provisioner.rules.wanted import Wanted

KNOWN = known.known_packages()
STACK = Stack(platform="linux-64", torch=(2, 10, 0), torch_cuda=(12, 8), python=(3, 12), gpus=(Gpu(capability=(8, 6)),))


def wanted(text, **changes):
    requirement = Requirement(text)
    return Wanted.of(KNOWN.named(requirement.name), requirement, replace(STACK, **changes), keep_variant=False)


def test_every_row_has_a_canonical_name_a_source_and_the_form_that_a_project_may_write():
    for name, row in table("packages").items():
        check_row(name, row)
        assert row["source"] and name == canonicalize_name(name)


def test_the_manual_explains_every_key():
    page = (Path(__file__).parents[2] / "docs/reference/packages.md").read_text()
    kinds = (KnownPackage, known.Limit, known.Variant, known.Page)
    assert [each.name for kind in kinds for each in fields(kind) if f"`{each.name}`" not in page] == []


def test_a_module_has_one_provider():
    counts = Counter(module for row in KNOWN for module in row.modules)
    assert max(counts.values()) == 1


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("Pytorch_Scatter", "torch-scatter"),
        ("llama_cpp", "llama-cpp-python"),
        ("tiny-cuda-nn", "tinycudann"),
        ("spconv-cu120", "spconv"),
        ("torchsparse", "torchsparse"),
        ("sklearn", "scikit-learn"),
        ("onnxruntime", "onnxruntime"),
        ("mmcv-full", "mmcv-full"),
        ("mamba", None),
        ("git", None),
        ("opencv-python-headless", None),
    ],
)
def test_what_a_name_means(name, row):
    assert getattr(KNOWN.named(name), "name", None) == row


def test_a_module_with_dots():
    found = [KNOWN.providing(name) for name in ("google.protobuf.message", "google.cloud", "cv2.typing")]
    assert [each and each.name for each in found] == ["protobuf", None, "opencv-python"]


def test_conda_names():
    found = [known.name_on_index(name) for name in ("pytorch", "opencv", "lmdb", "python-lmdb", "scipy", "ninja")]
    assert found == ["torch", "opencv-python", "", "lmdb", "scipy", ""]
    assert "opencv" not in known.conda_name_map(KNOWN)


def test_a_limit_on_numpy_reaches_every_variant():
    assert known.needs_numpy_1("opencv-contrib-python", (4, 9))
    assert not known.needs_numpy_1("opencv-python", (4, 10, 0, 84))
    assert not known.needs_numpy_1("pillow", (4, 9))


@pytest.mark.parametrize(
    ("text", "stack", "name"),
    [
        ("cupy", {}, "cupy-cuda12x"),
        ("cupy-cuda11x", {"torch_cuda": (13, 0)}, "cupy-cuda13x"),
        ("spconv", {"torch_cuda": (12, 1)}, "spconv-cu121"),
        ("triton", {"platform": "win-64"}, "triton-windows"),
        ("triton", {}, "triton"),
    ],
)
def test_variants(text, stack, name):
    assert wanted(text, **stack).name == name


@pytest.mark.parametrize(
    ("text", "torch", "allowed"),
    [
        ("torchcodec", (2, 10, 0), ["0.10.0"]),
        ("torchcodec", (2, 12, 0), ["0.17.0"]),
        ("xformers", (2, 6, 0), ["0.0.29.post3"]),
        ("xformers", (2, 11, 0), ["0.0.35"]),
        ("xformers>=0.0.36", (2, 11, 0), ["0.0.36"]),
    ],
)
def test_releases_that_are_tied_to_torch(text, torch, allowed):
    offered = ["0.9.1", "0.10.0", "0.17.0"] if "codec" in text else ["0.0.29.post1", "0.0.29.post3", "0.0.35", "0.0.36"]
    assert [each for each in offered if wanted(text, torch=torch).allows(Release(each))] == allowed


@pytest.mark.parametrize(
    ("text", "stack", "words"),
    [
        ("flash-attn", {"gpus": (Gpu(capability=(7, 5)),)}, "compute capability 8.0 or newer"),
        ("flash-attn==1.0.9", {"gpus": (Gpu(capability=(7, 5)),)}, ""),
        ("flash-attn", {"torch_cuda": (11, 8)}, ""),
        ("nunchaku", {"gpus": (Gpu(capability=(9, 0)),)}, "does not run on compute capability 9.0"),
        ("mamba-ssm", {"platform": "win-64"}, "does not run on win-64"),
        ("sageattention", {"torch_cuda": (12, 1), "gpus": (Gpu(capability=(8, 9)),)}, "CUDA 12.4 or newer"),
        ("sageattention", {"torch_cuda": (12, 1)}, ""),
        ("xformers==0.0.20", {}, "needs torch 2.4 or older"),
        ("cupy", {"torch_cuda": (10, 2)}, "no build for CUDA 10.2"),
    ],
)
def test_what_cannot_work(text, stack, words):
    why = wanted(text, **stack).refusal()
    assert words in why and bool(why) == bool(words)


def test_a_pin_on_an_old_release_keeps_to_the_index():
    texts = ("sageattention", "sageattention==2.2.0", "sageattention==1.0.6", "sageattention<2")
    assert [wanted(text).is_on_index for text in texts] == [False, False, True, True]


def test_needs_of_a_pin_count_as_declared():
    needs = [(need.subject, str(need.allowed), need.declared) for need in wanted("xformers==0.0.30").needs("r.txt", 1)]
    assert needs == [("torch", "2.7", True)]
    assert [(need.subject, need.declared) for need in wanted("mmcv").needs("r.txt", 1)] == [("python", False)]


def test_a_page_is_tried_for_earlier_minors_of_the_same_cuda():
    scatter = wanted("torch-scatter", torch=(2, 8, 0), torch_cuda=(12, 6))
    urls = scatter.page_urls(scatter.pages()[0], [], "")
    assert [url.rpartition("/")[2] for url in urls] == [f"torch-2.8.0+cu{each}.html" for each in (126, 124, 121)]
    assert not wanted("detectron2").pages()


@pytest.mark.parametrize(
    ("label", "reason"),
    [
        *(
            (label, None)
            for label in ("", "pt210cu128", "cu12torch2.10cxx11abitrue", "torch2100cu128", "cu128torch210")
        ),
        *((label, None) for label in ("cu128.torch2.10.0", "cu12.8torch2.10", "cu128torch2.9.0andhigher", "g1c0a2b")),
        ("pt21cu121", "torch 2.1"),
        ("torch2120cu130", "torch 2.12"),
        ("pyt1110", "torch 1.11"),
        ("cu128torch2.11.0andhigher", "torch 2.11"),
        ("abc123pt2.10.0cu130", "CUDA 13"),
        ("torch2100cu130", "CUDA 13"),
        ("cu122torch2.10cxx11abiFALSE", "the other C++ ABI"),
        ("pt210cpu", "not a build for CUDA"),
    ],
)
def test_labels(label, reason):
    misfit = label_misfit(label, Host(stack=STACK, cxx11_abi=True))
    assert misfit.reason.endswith(reason) if reason else misfit is None


@given(st.integers(0, 16), st.integers(0, 2), st.sampled_from(["pt2{0}", "torch2.{0}", "torch2{0}{1}", "pt2.{0}.{1}"]))
def test_a_label_fits_the_torch_that_it_was_written_for(minor, patch, form):
    label = f"cu128{form.format(minor, patch)}"
    assert not label_misfit(label, Host(stack=replace(STACK, torch=(2, minor, patch))))
    assert label_misfit(label, Host(stack=replace(STACK, torch=(1, minor))))


GOOD = BinaryFacts(module="p._C", architectures=["8.0"], glibc=(2, 17), cuda=12, torch_symbols=["_ZN3c101fE"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, None),
        ({"architectures": ["7.5+PTX"]}, None),
        ({"architectures": ["7.5", "9.0+PTX"]}, "binary-missing-gpu-arch"),
        ({"architectures": ["8.0a"]}, "binary-missing-gpu-arch"),
        ({"architectures": []}, "built-without-cuda"),
        ({"module": "p._cpu"}, "built-without-cuda"),
        ({"glibc": (2, 38)}, "glibc-too-old"),
        ({"cuda": 11}, "binary-cuda-runtime-mismatch"),
        ({"cuda": 11, "torch_symbols": []}, None),
        ({"torch_symbols": ["_ZN3c104goneE"]}, "binary-torch-mismatch"),
        ({"torch_symbols": ["_ZN3c105ErrorC2ENS_14SourceLocationESs"]}, "cxx11-abi-mismatch"),
    ],
)
def test_binaries(changes, cause):
    host = Host(
        stack=STACK, glibc=(2, 35), cxx11_abi=True, torch_lacks=lambda names: names[0] * (names != ["_ZN3c101fE"])
    )
    misfit = binaries_misfit([replace(GOOD, **changes)], host, KnownPackage(name="p", kernels="p._C"))
    assert (misfit and misfit.cause) == cause


def test_a_projects_row_changes_only_its_own_keys():
    own = KnownPackages({"Detectron2": {"git": "https://example.invalid/fork"}, "ours": {"modules": ["cv2"]}})
    row = own.named("detectron2")
    assert (row.git, row.kernels) == ("https://example.invalid/fork", "detectron2._C")
    assert own.is_own(row, "git") and not own.is_own(row, "pages")
    assert (own.providing("cv2").name, KNOWN.providing("cv2").name) == ("ours", "opencv-python")


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"module": ["a"]}, "unknown key 'module'"),
        ({"modules": "a"}, "cannot be 'a'"),
        ({"limits": [{"torch": ">=2"}]}, "limits.torch cannot be"),
        ({"limits": ["2.5"]}, "must be a table"),
        ({"pages": [{"torch": "2"}]}, "needs a url"),
        ({"git": "--upload-pack=x"}, "git cannot be"),
        ({"on_index": "gone"}, "is not one of"),
        ({"variables": {"A": 1}}, "variables cannot be"),
    ],
)
def test_a_mistake_in_a_row_is_named(row, words):
    with pytest.raises(BadInput, match=re.escape(words)):
        check_row("ours", row)
