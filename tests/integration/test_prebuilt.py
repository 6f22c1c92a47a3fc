"""`build --python NAME` with real pip and real compiled modules. torch is a stand-in, and makers' pages are local."""

import shutil
import sys

import pytest

from tests.support.building import records, repository
from tests.support.cuda_wheels import (
    OWN_TAG,
    cuda_wheel,
    git_instead_of_github,
    on_github,
    on_index,
    serve_makers,
    shared_library,
)
from tests.support.existing_python import make_venv
from tests.support.packages import SITE
from tests.support.packages_wheels import Wheel, publish_archive, publish_wheels
from tests.support.trees import write_tree

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc on Linux"),
]

SOURCES = {"setup.py": "from torch.utils.cpp_extension import *", "a.cu": "", "b.cpp": ""}
FLASH = ("Dao-AILab/flash-attention", "flash-attn")


@pytest.fixture(scope="module")
def channels(channels, tmp_path_factory):
    folder = shutil.copytree(channels, tmp_path_factory.mktemp("prebuilt") / "channels")
    index = folder / "simple"
    publish_wheels(index, [Wheel("nunchaku", "0.16.1"), Wheel("sageattention", "1.0.6"), Wheel("xformers", "0.0.36")])
    on_index(index, "spconv", "2.3.8", "spconv.core_cc", gpus=())
    on_index(index, "spconv-cu126", "2.3.8", "spconv.core_cc")
    on_index(index, "xformers", "0.0.35", "xformers._C", gpus=("9.0",))
    on_index(index, "xformers", "0.0.34", "xformers._C", requires=["torch==2.10.0"])
    publish_archive(index, "flash-attn", "2.8.3", SOURCES)
    for label in ("cu12torch2.8cxx11abiTRUE", "cu12torch2.10cxx11abiTRUE", "cu13torch2.10cxx11abiTRUE"):
        on_github(folder, *FLASH, f"2.8.3+{label}", "flash_attn_2_cuda", gpus=("8.0", "9.0"))
    return folder


@pytest.fixture
def python(tmp_path):
    venv = make_venv(tmp_path / "venv", "2.10.0", "12.8")
    write_tree(venv / SITE, {"torch/__init__.py": "", "torch/lib": None})
    return venv


@pytest.fixture
def build(reader, folder, python, tmp_path):
    serve_makers(reader)
    # One folder of bytecode for all tests, since pip is slow without it.
    (tmp_path.parent / "bytecode").mkdir(exist_ok=True)
    (write_tree(reader.home, {"provision": None}) / "provision/bytecode").symlink_to(tmp_path.parent / "bytecode")

    def run(*arguments, gpu="8.6", expect=0, env=()):
        words = ("build", "--python", python, "--gpu", gpu, "--json", *arguments)
        return reader.provision(
            *words, cwd=folder, env=git_instead_of_github(tmp_path / "git") | dict(env), expect=expect
        )

    return run


def installed(python):
    return sorted(info.stem for info in (python / SITE).glob("*.dist-info") if not info.name.startswith("torch-"))


def test_the_variant_replaces_the_cpu_build_and_no_toolchain_is_fetched(build, python, mirror):
    write_tree(python / SITE, records("spconv", "2.3.6"))
    listed = [*(python / SITE).glob("spconv*/*")]
    (python / SITE / "spconv-2.3.6.dist-info/RECORD").write_text("".join(f"{path},,\n" for path in listed))
    ran = build("SpConv")
    assert "SpConv means spconv-cu126" in ran.stderr
    assert (ran.json["status"], ran.json["binaries"][0]["loading"]) == ("prebuilt", "loaded")
    assert installed(python) == ["spconv_cu126-2.3.8"]
    assert build("spconv").json["status"] == "current"
    assert "would keep spconv==2.3.8" in build("spconv", "--dry-run").stderr
    assert build("spconv", "--force").json["status"] == "prebuilt"
    assert "are the same package" in build("spconv", "spconv-cu124", expect=2).stderr
    assert not mirror.contacted("conda-forge")


def test_a_wheel_without_code_for_the_gpu_is_passed_over(build):
    ran = build("xformers", "--dry-run")
    assert "has no code for compute capability 8.6, only for 9.0" in ran.stderr
    assert [(each["status"], "0.0.34" in each["source"]) for each in ran.json["packages"]] == [("prebuilt", True)]


def test_the_makers_page_needs_consent_and_gives_the_wheel_for_this_torch(build, mirror, python):
    without = build("flash_attn", "--dry-run")
    assert "flash-attn: compiles 2 files" in without.stderr and not mirror.contacted("Dao-AILab")
    assert build("flash-attn", "--yes", "--force", "--dry-run").json["packages"][0]["status"] == "compiles"
    assert not mirror.contacted("Dao-AILab")
    assert build("flash-attn", "--yes").json["status"] == "prebuilt"
    assert installed(python) == ["flash_attn-2.8.3+cu12torch2.10cxx11abiTRUE"]


def test_a_namesake_is_never_taken(build, mirror, tmp_path):
    assert build("nunchaku", expect=4).causes == ["consent-needed"]
    repository(tmp_path / "git/thu-ml/SageAttention", SOURCES)
    [package] = build("sageattention", "--yes", "--dry-run").json["packages"]
    assert package["source"].startswith("git+https://github.com/thu-ml/SageAttention@")
    assert not any("nunchaku" in path or "sageattention" in path for path in mirror.requests)


def test_what_cannot_work_on_the_gpu_is_said_before_any_download(build, mirror):
    assert build("spconv", "flash-attn", "--yes", gpu="7.5", expect=3).causes == ["package-unsupported"]
    assert mirror.requests == []


def test_a_private_index_keeps_its_name(build, tmp_path):
    on_index(tmp_path / "private", "nunchaku", "7.0", "nunchaku.ours")
    ran = build("nunchaku", "--dry-run", env={"PIP_EXTRA_INDEX_URL": str(tmp_path / "private")})
    assert "nunchaku-7.0" in ran.json["targets"][0]


def test_the_repositorys_own_copy_wins(build, folder):
    repository(folder, {f"third_party/knn/{name}": text for name, text in SOURCES.items()})
    (folder / "third_party/knn/setup.py").write_text("setup(name='simple_knn')")
    assert build("simple-knn", "--dry-run").json["targets"] == [str(folder / "third_party/knn")]
    assert "has no single source" in build("diff_gaussian_rasterization", expect=2).stderr


def test_each_wheel_of_a_collection_that_does_not_fit_is_passed_over_with_the_reason(build, python, tmp_path):
    links, c10 = tmp_path / "links", python / SITE / "torch/lib/libc10.so"
    c10.write_bytes(shared_library("void aoti_torch_here(void) {} void torch_here(void) {}", "-Wl,-soname,libc10.so"))
    calls = "extern void {0}(void); void (*use)(void) = {0};".format
    cuda_wheel(links, "ops", "5+cu118torch2.10", "ops._C")
    (links / f"ops-6-{OWN_TAG}.whl").write_text("no wheel")
    cuda_wheel(links, "ops", "4", "ops._C", tag=OWN_TAG.replace("linux", "manylinux_2_99"))
    cuda_wheel(links, "ops", "3", "ops._C", code=calls("_ZN3c104goneEv"), flags=["-Wl,--no-as-needed", "-xnone", c10])
    cuda_wheel(links, "ops", "2", "ops._C", code=calls("of_another_library"))
    linked = ["-Wl,--no-as-needed", f"-Wl,-rpath,{c10.parent}", "-xnone", c10]
    cuda_wheel(links, "ops", "1", "ops._C", code=calls("torch_here"), flags=linked)
    ran = build("ops", "--find-links", links)
    assert "this one has no _ZN3c104goneEv" in ran.stderr and "undefined symbol: of_another_library" in ran.stderr
    assert installed(python) == ["ops-1"]
    assert "it was made for CUDA 11" in build("ops>=4", "-f", links, "--dry-run", expect=2).stderr
    assert "does not exist as a folder" in build("ops", "--dry-run", expect=2).stderr


def test_a_wheel_that_does_not_import_leaves_the_python_as_it_was(build, python, tmp_path):
    cuda_wheel(tmp_path / "links", "ops", "1", "ops._C")
    build("ops", "-f", tmp_path / "links")
    broken = {"ops/__init__.py": "import absent"}
    cuda_wheel(tmp_path / "links", "ops", "2", "ops._C", requires=["spconv", "numpy"], files=broken)
    ran = build("ops", "-f", tmp_path / "links", expect=1)
    assert [each["status"] for each in ran.json["extensions"]] == ["prebuilt", "failed"]
    assert installed(python) == ["ops-1", "spconv_cu126-2.3.8"]
