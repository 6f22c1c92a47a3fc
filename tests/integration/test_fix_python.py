"""doctor, fix, explain and `build -r` with --python, and real pip, uv and binaries. torch is a stand-in."""

import json
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace

import pytest
from packaging.requirements import Requirement

from provisioner.checks.extensions import misfits
from provisioner.extensions.prebuilt_install import fitting_version
from provisioner.extensions.undo import undoing_on_failure
from provisioner.machine.extensions import find_extensions
from provisioner.machine.installation import Installation
from provisioner.machine.python import read_python
from provisioner.rules.known_packages import known_packages
from provisioner.rules.stack import Gpu
from provisioner.rules.wanted import Wanted
from tests.support.cuda_wheels import cuda_wheel, on_index, shared_library
from tests.support.existing_python import make_venv
from tests.support.mirror import committed_files
from tests.support.packages import SITE
from tests.support.packages_wheels import LINUX, Wheel, publish_archive, publish_wheels
from tests.support.team import edit
from tests.support.trees import write_tree

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc on Linux")
slow = pytest.mark.slow

OLD, NEW = "_ZN3c104warnEv", "_ZN3c104warnEi"
TAG = "cp{0}{1}-cp{0}{1}-".format(*sys.version_info) + LINUX


@pytest.fixture(scope="module")
def c10(tmp_path_factory):
    """A torch library that has both symbols, to link against."""
    folder = tmp_path_factory.mktemp("c10")
    (folder / "libc10.so").write_bytes(shared_library(f"void {OLD}() {{}} void {NEW}() {{}}", "-Wl,-soname,libc10.so"))
    return folder


def needing(symbol, c10):
    flags = (f"-L{c10}", "-lc10", "-Wl,-rpath,$ORIGIN/../torch/lib", "-Wl,-z,now")
    return {"code": f"void {symbol}(); void use() {{ {symbol}(); }}", "flags": flags}


@pytest.fixture(scope="module")
def channels(channels, tmp_path_factory, c10):
    folder = shutil.copytree(channels, tmp_path_factory.mktemp("fix") / "channels")
    index = folder / "simple"
    on_index(index, "xformers", "0.0.34", "xformers._C", requires=["torch==2.10.0"], **needing(NEW, c10))
    wheels = [Wheel("hub", f"1.{minor}", code="fetch = 1" if 1 <= minor <= 3 else "") for minor in range(6)]
    wheels += [Wheel("einops", "1.0"), Wheel("einops", "2.0", code="pack = 1"), Wheel("mystery", "1.0")]
    wheels += [Wheel("arrays", "1.0", code="sctypes = 1"), Wheel("arrays", "2.0")]
    wheels += [Wheel("vision", "1.0", requires=("arrays",)), Wheel("vision", "2.0", requires=("arrays>=2",))]
    wheels += [
        Wheel("nets", "2.0", requires=("tokens>=2", "beta>=1b1"), code="import beta; Cache = 1"),
        Wheel("nets", "2.5", code="Cache = 1"),
        Wheel("nets", "3.0"),
    ]
    wheels += [Wheel("nets", "0.5", code="import einops"), Wheel("tokens", "1.0"), Wheel("tokens", "2.0")]
    wheels += [Wheel("layers", "0.5", code="import einops"), Wheel("beta", "1b1")]
    if sys.version_info[:2] not in ((3, 11), (3, 12)):
        wheels += [Wheel("torch", "2.10.0", TAG, ("nvidia-cuda-runtime-cu12==12.8.90",), "12.8")]
        wheels += [Wheel("torchvision", "0.25.0", TAG, ("torch==2.10.0",))]
    publish_wheels(index, wheels)
    publish_wheels(index, [Wheel("speech", "1.0"), Wheel("speech", "0.9")])
    dates = {"torch-2.6.0": "2025-01", "torch-2.8.0": "2025-08", "speech-1.0": "2025-09", "torch-2.10.0": "2026-01"}
    for release, month in dates.items():
        page = index / release.partition("-")[0] / "index.html"
        page.write_text(page.read_text().replace(f">{release}", f' data-upload-time="{month}-01T00:00:00Z">{release}'))
    publish_archive(index, "deepspeed", "1.0", {"setup.py": ""})
    return folder


@pytest.fixture
def venv(tmp_path):
    venv = make_venv(tmp_path / "venv", "2.10.0", "12.8")
    library = shared_library(f"void {NEW}() {{}}", "-Wl,-soname,libc10.so")
    write_tree(venv / SITE, {"torch/__init__.py": "", "torch/lib/libc10.so": library})
    return venv


@pytest.fixture
def run(reader, folder, venv, tmp_path):
    (tmp_path.parent / "bytecode").mkdir(exist_ok=True)
    (write_tree(reader.home, {"provision": None}) / "provision/bytecode").symlink_to(tmp_path.parent / "bytecode")

    def provision(verb, *arguments, expect=0, python=venv):
        return reader.provision(verb, "--python", python, "--json", *arguments, cwd=folder, expect=expect)

    return provision


def put(venv, name, version, files=(), *, requires=(), origin=None):
    """Install a package of Python files as pip would."""
    info, files = f"{name}-{version}.dist-info", dict(files) or {f"{name}/__init__.py": ""}
    files[f"{info}/METADATA"] = f"Name: {name}\nVersion: {version}\n" + "".join(
        f"Requires-Dist: {each}\n" for each in requires
    )
    files |= {f"{info}/INSTALLER": "pip"} | ({f"{info}/direct_url.json": json.dumps(origin)} if origin else {})
    record = "".join(f"{path},,{len(data)}\n" for path, data in files.items()) + f"{info}/RECORD,,\n"
    write_tree(venv / SITE, files | {f"{info}/RECORD": record})


def put_compiled(venv, name, version, module, *, origin=None, requires=(), **options):
    with zipfile.ZipFile(cuda_wheel(venv.parent / "wheels", name, version, module, **options)) as wheel:
        files = {path: wheel.read(path) for path in wheel.namelist() if ".dist-info" not in path}
    put(venv, name, version, files, origin=origin, requires=requires)


def versions(venv):
    return dict(info.stem.split("-") for info in (venv / SITE).glob("*.dist-info"))


def state(venv):
    return {path: data for path, data in committed_files(venv / SITE).items() if "__pycache__" not in path}


def made(ran):
    return [f"{each['action']} {each['target']}" for each in ran.json["repairs"]]


def test_each_kind_of_misfit_is_read_from_the_files(venv, c10, tmp_path):
    put_compiled(venv, "good", "1", "good._C", **needing(NEW, c10))
    put_compiled(venv, "stale", "1", "stale._C", **needing(OLD, c10))
    put_compiled(venv, "for_hopper", "1", "for_hopper._C", gpus=["9.0"], **needing(NEW, c10))
    put_compiled(venv, "only_cpp", "1", "only_cpp._C", gpus=(), **needing(NEW, c10))
    cpu = needing(NEW, c10)
    cpu["code"] += 'const char* no = "Not compiled with GPU support";'
    put_compiled(venv, "for_cpu", "1", "for_cpu._C", gpus=(), **cpu)
    put_compiled(venv, "torchvision", "1", "torchvision._C", gpus=(), **needing(NEW, c10))
    put(venv, "nunchaku", "0.16.1")
    put(venv, "spconv", "2.3.8")
    put(venv, "cupy_cuda11x", "13.0")
    put(venv, "flash_attn", "2.8.3")
    put(venv, "sageattention", "1.0.6")
    put(venv, "gsplat", "1.5", {"gsplat/__init__.py": "", "gsplat/cuda/a.cu": ""})
    put(venv, "clip", "1.0", requires=["torch"])
    put(venv, "bitsandbytes", "0.45", {"bitsandbytes/libbitsandbytes_cuda126.so": ""})
    optional = {"ao/mx.cpython-38-x86_64-linux-gnu.so": (venv / SITE / "good/_C.so").read_bytes()}
    put(venv, "ao", "1", optional | {"ao-1.dist-info/WHEEL": "Tag: cp38-abi3-linux_x86_64"})
    builds = {"2.10.0": "good", "2.9.0": "stale"}
    by_torch = {
        f"dgl/lib_pytorch_{each}.so": (venv / SITE / name / "_C.so").read_bytes() for each, name in builds.items()
    }
    put(venv, "dgl", "2", by_torch)
    put(venv, "onnxruntime_gpu", "1.23", {"onnxruntime/capi/state.so": "for the GPU"})
    put(venv, "onnxruntime", "1.23", {"onnxruntime/capi/state.so": "for the CPU alone"})

    def editable(name, files):
        folder = write_tree(tmp_path / name, files)
        origin = {"url": folder.as_uri(), "dir_info": {"editable": True}}
        put(venv, name, "1", {f"{name}-1.dist-info/top_level.txt": name}, origin=origin)

    stale = (venv / SITE / "stale/_C.so").read_bytes()
    editable("edited", {"edited/_C.so": stale})
    editable("older", {"older/_C.cpython-38-x86_64-linux-gnu.so": stale})
    editable("skipped", {"setup.py": "modules = [CUDAExtension('a', [])] if cuda else []"})
    editable("by_name", {"setup.py": "kind = CUDAExtension if cuda else None"})
    without_kernels = (venv / SITE / "only_cpp/_C.so").read_bytes()
    editable("fell_back", {"setup.py": "CUDAExtension('a', ['a.cu'])", "fell_back/_C.so": without_kernels})
    editable("only_calls", {"setup.py": "CUDAExtension('a', ['a.cpp'])", "only_calls/_C.so": without_kernels})
    editable("plain", {"setup.py": "setup()"})
    egg = write_tree(venv / SITE / "eggy-1-py3.egg", {"EGG-INFO/PKG-INFO": "Name: eggy\nVersion: 1", "eggy.so": stale})
    write_tree(egg, {"EGG-INFO/top_level.txt": "eggy", "../easy-install.pth": str(egg)})

    python = read_python(venv / "bin/python")
    stack = replace(python.stack, gpus=(Gpu(capability=(8, 6)),))
    found = misfits(python, find_extensions(python, Installation.of(python)), stack)
    assert {name: misfit.cause for name, misfit in found.items()} == {
        **dict.fromkeys(["stale", "edited", "eggy"], "binary-torch-mismatch"),
        **dict.fromkeys(["for-cpu", "spconv", "flash-attn", "skipped", "torchvision"], "built-without-cuda"),
        **dict.fromkeys(["by-name", "fell-back"], "built-without-cuda"),
        "for-hopper": "binary-missing-gpu-arch",
        "nunchaku": "wrong-package-same-name",
        **dict.fromkeys(["cupy-cuda11x", "bitsandbytes"], "binary-cuda-runtime-mismatch"),
        "older": "wheel-wrong-platform",
        "onnxruntime-gpu": "extension-version-mismatch",
    }


@pytest.mark.parametrize(("requires", "fitting"), [([], ""), (["torch"], "1.0")])
def test_an_installed_namesake_is_not_taken_for_the_package(venv, requires, fitting):
    put(venv, "clip", "1.0", requires=requires)
    python = read_python(venv / "bin/python")
    wanted = Wanted.of(known_packages().named("clip"), Requirement("clip"), python.stack, keep_variant=True)
    assert fitting_version(python, wanted) == fitting


@pytest.mark.parametrize(
    "kind", ["overwritten", "editable", "pkg_resources", "record", "setuptools", "old", "v1", "option", "unbuilt", "gl"]
)
def test_the_repair_that_is_proposed(run, venv, folder, kind):
    if kind == "overwritten":
        put(venv, "nvidia_nccl_cu13", "2", {"nvidia/libnccl.so.2": "the newer"})
        put(venv, "nvidia_nccl_cu12", "1", {"nvidia/libnccl.so.2": "older"})
        shutil.rmtree(next((venv / SITE).glob("torch-*")))
        put(venv, "torch", "2.10.0", {"torch/__init__.py": "raise ImportError('undefined symbol: ncclNew')"})
    elif kind == "editable":
        origin = {"url": write_tree(folder / "knn", {"setup.py": ""}).as_uri(), "dir_info": {"editable": True}}
        put(venv, "simple_knn", "1", {"simple_knn-1.dist-info/top_level.txt": "simple_knn"}, origin=origin)
    elif kind == "record":
        write_tree(venv / SITE, {"numpy-1.26.dist-info/REQUESTED": "", "other-1.dist-info/REQUESTED": ""})
        put(venv, "guard", "1", {"guard.py": "raise ValueError('need numpy>=1.17, found None')"})
    elif kind == "setuptools":
        put(venv, "setuptools", "60", {"pkg_resources/__init__.py": "import pkgutil; pkgutil.LongGone"})
    elif kind == "old":
        put(venv, "deepspeed", "0.9", {"deepspeed/__init__.py": "from torch import long_gone"})
    elif kind == "v1":
        put(venv, "sageattention", "1.0.6")
        put(venv, "app", "1", {"app.py": "from sageattention import sageattn_qk_int8_pv_fp8_cuda"})
    elif kind == "option":
        put(venv, "app", "1", {"app.py": "import mystery"}, requires=["mystery<2; extra == 'fast'"])
        edit(venv / SITE / "app-1.dist-info/METADATA", "Version:", "Provides-Extra: fast\nVersion:")
    elif kind == "unbuilt":
        write_tree(folder, {"setup.py": "setup(ext_modules=[C('ops._C')])", "ops/__init__.py": "from . import _C"})
    elif kind == "gl":
        code = "raise ImportError('libGL.so.1: cannot open shared object file')"
        put(venv, "opencv_python", "4.9", {"cv2/__init__.py": code})
    module, *repairs = {
        "option": ("app", "add mystery<2"),
        "unbuilt": ("ops", f"build -e {folder}"),
        "gl": ("cv2", "remove opencv-python", "reinstall opencv-python-headless==4.9"),
        "v1": ("app", "add sageattention>1.0.6"),
        "record": ("guard", "remove numpy-1.26.dist-info"),
        "setuptools": ("pkg_resources", "add setuptools>=70.1,<82"),
        "old": ("deepspeed", "add deepspeed>0.9"),
        "overwritten": ("torch", "reinstall nvidia-nccl-cu13==2"),
        "editable": ("simple_knn", "rebuild simple-knn"),
        "pkg_resources": ("pkg_resources", "add setuptools<82"),
    }[kind]
    assert made(run("fix", "--dry-run", "--entry", module, expect=1)) == repairs


@slow
@pytest.mark.parametrize(
    ("code", "repairs"),
    [
        ("from arrays import sctypes", ["hold arrays<=1.0", "hold vision<=1.0"]),
        ("from nets import Cache", ["upgrade nets==2.0", "upgrade tokens==2.0"]),
        ("from layers import Cache", []),
    ],
)
def test_a_release_is_found_either_way_with_the_packages_that_must_follow(run, venv, code, repairs):
    put(venv, "app", "1", {"app.py": code}, requires=["absent", "hub>9"])
    put(venv, "arrays", "2.0")
    put(venv, "vision", "2.0", requires=["arrays>=2"])
    for name in ("nets", "tokens", "layers", "hub"):
        put(venv, name, "1.0")
    assert made(run("fix", "--yes", "--entry", "app", expect=0 if repairs else 1)) == repairs
    assert versions(venv)["hub"] == "1.0"


@slow
@pytest.mark.skipif(sys.version_info[:2] not in ((3, 11), (3, 12)), reason="the index has no earlier torch for it")
def test_the_torch_of_a_packages_day_is_the_last_resort_and_is_undone_if_it_does_not_help(run, venv):
    put(venv, "speech", "1.0", {"speech.py": "from torch import long_gone"})
    assert made(run("fix", "--dry-run", "--entry", "speech", expect=1)) == ["install torch 2.8.0 for CUDA 12.8"]
    before = state(venv)
    failed = run("fix", "--yes", "--entry", "speech", expect=1)
    assert "installing torch==2.8.0" in failed.stderr and state(venv) == before
    put(venv, "modern", "1", requires=["torch>=2.9"])
    assert not made(run("fix", "--dry-run", "--entry", "speech", expect=1))


def test_a_transformers_that_has_switched_torch_off_is_seen(run, venv):
    files = {"transformers/__init__.py": "", "transformers/utils.py": "def requires_backends(*_): raise ImportError"}
    put(venv, "transformers", "9", files, requires=["torch>=3; extra == 'torch'"])
    assert "transformers with torch" in run("fix", "--offline", expect=1).json["findings"][0]["summary"]


def test_undoing_puts_back_the_binaries_among_the_sources_and_touches_nothing_else(venv, folder):
    write_tree(folder, {"ops/old.so": "old"})
    with pytest.raises(KeyboardInterrupt), undoing_on_failure(venv / SITE) as checkpoint:
        checkpoint.keep_binaries(folder)
        (folder / "ops/old.so").unlink()
        write_tree(folder, {"ops/old.so": "new", "ops/new.so": "", "ops/notes.py": ""})
        raise KeyboardInterrupt
    assert {file.name: file.read_text() for file in (folder / "ops").iterdir()} == {"old.so": "old", "notes.py": ""}


@slow
def test_an_upgrade_of_torch_is_seen_explained_and_mended_after_the_plan(run, venv, c10, folder):
    put_compiled(venv, "xformers", "0.0.30", "xformers._C", **needing(OLD, c10))
    fix, before = f"provision fix --python {venv}/bin/python", state(venv)
    [seen] = [each for each in run("doctor", expect=None).json["findings"] if "xformers" in each["summary"]]
    assert (seen["cause"], seen["fix"]) == ("binary-torch-mismatch", fix)
    for log in ("AssertionError: The fast kernels could not be loaded", "DLL load failed while importing _C\nxformers"):
        [finding] = run("explain", write_tree(folder, {"log": log}) / "log").json["findings"]
        assert (finding["cause"], finding["fix"]) == ("binary-torch-mismatch", fix)
    for flags in ((), ("--dry-run", "--yes")):
        ran = run("fix", *flags, expect=1)
        assert made(ran) == ["rebuild xformers"] and state(venv) == before
        assert ran.json["findings"][0]["fix"].count("--yes") == 1 and "--dry-run" not in ran.json["findings"][0]["fix"]
    assert made(run("fix", "--yes")) == ["rebuild xformers"] and versions(venv)["xformers"] == "0.0.34"
    assert not made(run("fix"))


@slow
def test_a_cpu_torch_is_replaced_with_its_companions_unless_an_extension_cannot_follow(run, venv, c10, folder):
    shutil.rmtree(next((venv / SITE).glob("torch-*")))
    files = {"torch/version.py": "__version__ = '2.10.0+cpu'\ncuda = None", "torch/__init__.py": ""}
    put(
        venv, "torch", "2.10.0+cpu", files | {"torch/lib/libc10.so": (venv / SITE / "torch/lib/libc10.so").read_bytes()}
    )
    put(venv, "torchvision", "0.25.0+cpu")
    put_compiled(venv, "orphan", "1", "orphan._C", **needing(NEW, c10))
    write_tree(folder, {"log": "OSError: CUDA_HOME environment variable is not set."})
    assert run("explain", "log").causes == ["torch-cpu-only"]
    before = state(venv)
    failed = run("fix", "--yes", expect=1)
    assert "orphan" in failed.json["findings"][0]["summary"] and not made(failed) and state(venv) == before

    shutil.rmtree(venv / SITE / "orphan-1.dist-info")
    assert made(run("fix", "--yes")) == ["install torch 2.10.0 for CUDA 12.8, with torchvision"]
    assert {"torch": "2.10.0", "torchvision": "0.25.0"}.items() < versions(venv).items()
    assert "nvidia_cuda_runtime_cu12" in versions(venv)


@slow
def test_what_a_module_needs_is_added_moved_and_restored_and_no_name_is_guessed(run, venv, folder):
    code = "from hub import fetch\nfrom einops import pack\nfrom collections import Mapping\nimport mystery.version"
    put(venv, "app", "1", {"app/__init__.py": code}, requires=["mystery"])
    put(venv, "hub", "1.5")
    put(venv, "einops", "1.0")
    assert sorted(made(run("fix", "--yes", "--entry", "app"))) == [
        "add mystery",
        "hold hub<=1.3",
        "restore collections.Mapping",
        "upgrade einops==2.0",
    ]
    subprocess.run([venv / "bin/python", "-c", "import app"], check=True)
    (venv / SITE / "mystery/version.py").unlink()
    assert made(run("fix", "--yes", "--entry", "app")) == ["reinstall mystery==1.0"]
    before = state(venv)
    write_tree(folder, {"main.py": "import lpips_fork"})
    assert "stranger" in run("fix", "--yes", "--entry", "main.py", expect=1).json["findings"][0]["fix"]
    assert run("fix", "--entry", "no such.py", expect=2) and state(venv) == before


@slow
def test_explain_names_the_true_source_of_an_absent_package(run, venv, folder):
    write_tree(folder, {"ops/setup.py": "setup(name='cloud_ops', ext_modules=[])", "README.md": ""})
    for log, target in (
        ("Version: Package 'nunchaku' not found.", "nunchaku"),
        ("ImportError: No module named 'cloud_ops'", "./ops"),
    ):
        [finding] = run("explain", write_tree(folder, {"log": log}) / "log").json["findings"]
        assert finding["fix"] == f"provision build --python {venv}/bin/python {target}"
    put(venv, "nunchaku", "0.16.1")
    write_tree(folder, {"log": "ModuleNotFoundError: No module named 'nunchaku.lora'"})
    assert run("explain", "log").causes == ["wrong-package-same-name"]


@slow
def test_a_requirements_file_is_taken_whole_and_recorded_for_uv(reader, mirror, run, venv, folder):
    listed = "\ufefftorch\r\nXformers  # fast\r\n-r more.txt\r\nflash-attn; sys_platform == 'darwin'\r\n"
    project = f'[project]\nname = "app"\nversion = "1"\nrequires-python = "==3.{sys.version_info[1]}.*"\n'
    write_tree(folder, {"r.txt": listed, "more.txt": "einops<2", "pyproject.toml": project, "bad.txt": "a b c"})
    assert "compiles nothing" in run("build", expect=2).stderr
    assert "bad.txt:1" in run("build", "-r", "bad.txt", expect=2).stderr

    own = shutil.move(venv, folder / ".venv")
    reader.env |= {"UV_DEFAULT_INDEX": f"{mirror.url}simple", "UV_CACHE_DIR": reader.home / "uv"}
    reader.run(sys.executable, "-m", "uv", "lock", cwd=folder, VIRTUAL_ENV=None)
    inactive = reader.provision("build", "-r", "r.txt", "--json", cwd=folder, env={"VIRTUAL_ENV": None}, expect=2)
    assert inactive.json["findings"][0]["fix"].endswith(f"--python {own}/bin/python")
    assert "uv-sync-removes" in run("build", "-r", "r.txt", python=own).causes
    assert versions(own) == {"einops": "1.0", "xformers": "0.0.34", "torch": "2.10.0"}
    assert "xformers" not in (folder / "pyproject.toml").read_text()
    run("build", "xformers", "--yes", python=own)
    reader.run(sys.executable, "-m", "uv", "sync", cwd=folder, VIRTUAL_ENV=None)
    assert "xformers" in versions(own) and "einops" not in versions(own)


def test_a_kernel_starts_its_python_through_run(run, venv, tmp_path):
    assert "pip install ipykernel" in run("export", "kernel", expect=4).json["findings"][0]["fix"]
    paths = f"def jupyter_data_dir(): return {str(tmp_path / 'jupyter é')!r}"
    write_tree(venv / SITE, {"ipykernel.py": "", "jupyter_core/paths.py": paths})
    run("export", "kernel")
    [file] = (tmp_path / "jupyter é").glob("kernels/*/kernel.json")
    python = str(venv / "bin/python")
    assert json.loads(file.read_text())["argv"][3:9] == ["run", "--python", python, python, "-m", "ipykernel_launcher"]


def test_an_interrupt_in_the_middle_of_pips_work_is_undone(venv):
    put(venv, "cupy", "1", {"cupy/__init__.py": "", "nvidia/cupy/lib.so": "old"})
    before = state(venv)
    with pytest.raises(KeyboardInterrupt), undoing_on_failure(venv / SITE) as checkpoint:
        checkpoint.keep("cupy")
        for folder in (venv / SITE / name for name in ("cupy", "cupy-1.dist-info", "nvidia/cupy")):
            folder.rename(folder.with_name(f"~{folder.name[1:]}"))
        write_tree(venv / SITE, {"cupy/half.py": "", "cupy/__init__.py": "new"})
        raise KeyboardInterrupt
    assert state(venv) == before


def test_a_dry_run_of_a_requirements_file_names_the_pins_that_will_not_hold(run, folder):
    write_tree(folder, {"r.txt": "torch==2.9.0\neinops"})
    ran = run("build", "-r", "r.txt", "--dry-run")
    assert "pip would install einops" in ran.stderr and "torch==2.9.0" in ran.json["findings"][0]["summary"]


def test_a_library_that_the_loader_refuses_is_installed_again_and_the_systems_is_named(run, venv, folder):
    put(
        venv,
        "fft",
        "1",
        {"fft/__init__.py": "import ctypes\nctypes.CDLL(__path__[0] + '/libfft.so')", "fft/libfft.so": "0" * 99},
    )
    record = venv / SITE / "fft-1.dist-info/RECORD"
    record.write_text(record.read_text().replace("libfft.so,,", "libfft.so,sha256=other,"))
    assert made(run("fix", "--dry-run", "--entry", "fft", expect=1)) == ["reinstall fft==1"]
    write_tree(folder, {"main.py": "import video", "video.py": "import ctypes\nctypes.CDLL('libavnothing.so.58')"})
    assert (
        "package that has libavnothing.so.58" in run("fix", "--entry", "main.py", expect=1).json["findings"][0]["fix"]
    )


def test_a_modules_namesake_is_replaced_and_anyones_requirement_can_name_the_release(run, venv, folder):
    put(venv, "whisper", "1", {"whisper.py": ""})
    put(venv, "bindings", "13", {"cuda/bindings/__init__.py": ""})
    put(venv, "app", "1", requires=["bindings==12"])
    write_tree(folder, {"a.py": "from whisper import load_model", "b.py": "from cuda import cudart"})
    planned = made(run("fix", "--dry-run", "--entry", "a.py", "--entry", "b.py", expect=1))
    assert planned == ["remove whisper", "add openai-whisper", "add bindings==12"]


def test_the_printed_command_mends_a_leftover_file_and_a_folder_that_hides_a_package(run, venv, c10, folder):
    put(venv, "tool", "1", {"tool/__init__.py": "import os\nif 'old.py' in os.listdir(__path__[0]): from . import old"})
    write_tree(venv / SITE, {"tool/old.py": "assert False"})
    put_compiled(venv, "ops", "1", "ops._C", **needing(NEW, c10))
    write_tree(folder, {"ops/__init__.py": "from . import _C", "a.py": "import tool", "b.py": "import ops"})
    entries = ("--offline", "--entry", "a.py", "--entry", "b.py")
    for finding in run("fix", *entries, expect=1).json["findings"]:
        subprocess.run(finding["fix"], shell=True, check=True)
    run("fix", *entries)


@pytest.mark.parametrize(("more", "planned"), [("", ["add mystery<2"]), ("--extra-index-url http://127.0.0.1:9/", [])])
def test_a_requirements_file_names_a_missing_module_unless_it_has_its_own_index(run, folder, more, planned):
    write_tree(folder, {"main.py": "import mystery", "requirements.txt": f"Mystery<2\n{more}"})
    assert made(run("fix", "--dry-run", "--entry", "main.py", expect=1)) == planned


def test_a_module_that_torchaudio_loads_only_on_demand_is_not_imported_alone(run, venv, c10, tmp_path):
    (tmp_path / "libnosox.so").write_bytes(shared_library("", "-Wl,-soname,libnosox.so"))
    options = needing(NEW, c10)
    options["flags"] += (f"-L{tmp_path}", "-Wl,--no-as-needed", "-lnosox")
    put_compiled(venv, "torchaudio", "2.10.0", "torchaudio._sox", **options)
    assert not made(run("fix"))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="an earlier Python takes such a default")
def test_code_that_is_older_than_its_python_is_named_and_not_the_standard_library(run, venv):
    code = "from dataclasses import dataclass\n@dataclass\nclass A: pass\n@dataclass\nclass B: a: A = A()"
    put(venv, "seq", "1", {"seq.py": code})
    [finding] = run("fix", "--offline", "--entry", "seq", expect=1).json["findings"]
    assert finding["evidence"].startswith("seq.py:") and "--python 3.10" in finding["fix"]


def test_a_missing_library_is_a_failure_and_not_missing_data(run, venv):
    put(venv, "graphs", "1", {"graphs.py": "raise FileNotFoundError('Cannot find libgraphbolt_pytorch_2.8.0.so')"})
    assert run("fix", "--offline", "--entry", "graphs", expect=1).json["entry_points"][0]["status"] == "fails"


@slow
def test_explain_gives_fix_the_script_and_a_repair_that_mends_one_of_its_imports_stays(run, venv, folder):
    put(venv, "hub", "1.5")
    put(venv, "audio", "1", {"audio/__init__.py": "import pkg_resources"})
    script = write_tree(folder, {"a.py": "import audio", "b.py": "from hub import fetch\nimport mine"}) / "a.py"
    traceback = subprocess.run([venv / "bin/python", script], capture_output=True, text=True).stderr
    for warning in ("", "A module that was compiled using NumPy 1.x cannot be run in\nNumPy 2.2.6 as it may crash.\n"):
        write_tree(folder, {"log": warning + traceback})
        first = run("explain", "log").json["findings"][0]["fix"].splitlines()[0]
        assert first == f"provision fix --python {venv}/bin/python --entry {script}"
    assert made(run("fix", "--yes", "--entry", "b.py", expect=1)) == ["hold hub<=1.3"]
    assert versions(venv)["hub"] == "1.3"
