import shutil
import subprocess
import sys
from email import message_from_bytes

import pytest
from wheel.wheelfile import WheelFile

from provisioner.errors import BadInput
from provisioner.extensions.wheels import label_wheel
from provisioner.rules.binary_fit import glibc_floor
from provisioner.rules.stack import Stack

STACK = Stack(torch=(2, 11, 0), torch_cuda=(13, 0))
METADATA = (
    "Metadata-Version: 2.1\nName: My.Kernels\nVersion: {}\nAuthor: Zoë\nLicense: one\n        two\n"
    "Requires-Dist: Torch (>=1.7)\nRequires-Dist: torchvision\n\nAbout it.\n\nVersion: 9\n"
)


def labelled(tmp_path, version="1.0", tag="cp312-cp312-win_amd64", binary=b"MZ", architectures=(), text=METADATA):
    built = tmp_path / f"my_kernels-{version}-{tag}.whl"
    with WheelFile(built, "w") as wheel:
        wheel.writestr("my_kernels/_C.so", binary)
        wheel.writestr(f"my_kernels-{version}.data/scripts/tool", "")
        wheel.writestr(f"my_kernels-{version}.dist-info/METADATA", text.format(version))
        wheel.writestr(f"my_kernels-{version}.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n\n")
    (tmp_path / "out").mkdir(exist_ok=True)
    return label_wheel(built, STACK, tmp_path / "out", architectures)


def test_a_wheel_is_replaced_only_by_one_that_runs_on_the_same_gpus(tmp_path):
    first = labelled(tmp_path, architectures=["7.5", "9.0+PTX"])
    content = first.path.read_bytes()
    for fewer in (["8.9"], ["7.5", "9.0"]):
        with pytest.raises(BadInput, match=r"9\.0\+PTX that the new wheel lacks"):
            labelled(tmp_path, architectures=fewer)
    assert first.path.read_bytes() == content
    assert (first.replaced, labelled(tmp_path, architectures=["7.5+PTX", "8.9", "9.0+PTX"]).replaced) == (False, True)
    first.path.write_bytes(b"someone else's")
    with pytest.raises(BadInput, match="does not say which GPUs"):
        labelled(tmp_path)


@pytest.mark.parametrize(("old", "new"), [("1.0", "1.0+cu130torch2.11"), ("1.0+abc", "1.0+abc.cu130torch2.11")])
def test_the_wheel_names_its_torch_and_cuda_and_keeps_the_rest(tmp_path, old, new):
    result = labelled(tmp_path, old)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [f"my_kernels-{new}-cp312-cp312-win_amd64.whl"]
    with WheelFile(result.path) as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist()}  # Reading checks each file against RECORD.
    assert f"my_kernels-{new}.data/scripts/tool" in files
    text = files[f"my_kernels-{new}.dist-info/METADATA"]
    metadata = message_from_bytes(text)
    assert (metadata["Version"], metadata.get_all("Requires-Dist")) == (new, ["torch==2.11.0.*", "torchvision"])
    assert "Author: Zoë\nLicense: one\n        two\n".encode() in text
    assert text.endswith(b"\n\nAbout it.\n\nVersion: 9\n")


@pytest.mark.skipif(not shutil.which("gcc") or sys.platform != "linux", reason="needs gcc")
def test_the_glibc_floor_is_read_from_a_real_library(tmp_path):
    (tmp_path / "a.c").write_text("#include <sys/random.h>\nlong f(void* p) { return getrandom(p, 1, 0); }")
    subprocess.run(["gcc", "-shared", "-fPIC", "a.c", "-o", "a.so"], cwd=tmp_path, check=True)
    result = labelled(tmp_path, tag="cp312-cp312-linux_x86_64", binary=(tmp_path / "a.so").read_bytes())
    assert result.glibc == (2, 25)
    with WheelFile(result.path) as wheel:
        assert wheel.read(f"{wheel.dist_info_path}/WHEEL").endswith(b"Tag: cp312-cp312-manylinux_2_25_x86_64\n")


@pytest.mark.skipif(not shutil.which("gcc") or sys.platform != "linux", reason="needs gcc")
@pytest.mark.parametrize(
    ("also", "stated", "label", "needs"),
    [
        ("torch_call_dispatcher", "(>=1.7)", "cu130", "Torch>=1.7"),
        ("torch_call_dispatcher", "", "cu130torch2.11andhigher", "torch>=2.11"),
        ("_ZN3c1010TensorImpl4sizeEv", "(>=1.7)", "cu130torch2.11", "torch==2.11.0.*"),
    ],
)
def test_only_a_binary_that_keeps_to_the_stable_abi_keeps_its_range(tmp_path, also, stated, label, needs):
    calls = f"aoti_torch_get_dim(); {also}();"
    (tmp_path / "a.c").write_text(f"void aoti_torch_get_dim(), {also}(); void f() {{ {calls} }}")
    for words in ("-xc /dev/null -o libtorch_cpu.so", "a.c -o a.so -L. -Wl,--no-as-needed -ltorch_cpu"):
        subprocess.run(["gcc", "-shared", "-fPIC", *words.split()], cwd=tmp_path, check=True)
    binary, text = (tmp_path / "a.so").read_bytes(), METADATA.replace("(>=1.7)", stated)
    result = labelled(tmp_path, tag="cp39-abi3-linux_x86_64", binary=binary, text=text)
    assert (result.version, result.torch) == (f"1.0+{label}", needs)
    with WheelFile(result.path) as wheel:
        metadata = message_from_bytes(wheel.read(f"{wheel.dist_info_path}/METADATA"))
    assert metadata.get_all("Requires-Dist") == [needs, "torchvision"]


@pytest.mark.parametrize(
    ("needed", "floor"),
    [
        ([], ()),
        (["GLIBC_2.2.5", "GLIBC_PRIVATE", "libcudart.so.13"], (2, 17)),
        (["GLIBC_2.14", "GLIBCXX_3.4.21"], (2, 24)),
        (["GLIBC_2.34", "GLIBCXX_3.4"], (2, 34)),
    ],
)
def test_the_floor_covers_glibc_and_libstdcxx(needed, floor):
    assert glibc_floor(needed) == floor
