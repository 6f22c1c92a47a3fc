"""Reading a Python without importing its torch, and asking the driver."""

import os
import shutil
import subprocess
import sys

import pytest

from provisioner.machine.python import read_python
from tests.support.cli import linux_only
from tests.support.doctor import Rig, put

pytestmark = linux_only
ERROR = "_ZN3c105ErrorC2ENS_14SourceLocationE"


@pytest.mark.parametrize(
    ("symbol", "abi"), [(f"{ERROR}NSt7__cxx1112basic_string", True), (f"__cxx11\0{ERROR}Ss", False)]
)
def test_torch_is_read_from_its_files_and_none_of_them_is_run(tmp_path, symbol, abi):
    rig = Rig(tmp_path)
    torch = rig.torch(then=f"open({str(tmp_path / 'ran')!r}, 'w')")
    version = "\ufeff__version__ = '2.11.0+cu130'\r\ncuda: 'str | None' = '13.0'\r\nhip = None\r\nraise SystemExit\r\n"
    put(torch / "version.py", version)
    put(torch / "lib" / "libc10.so", symbol)
    put(torch / "lib" / "libtorch_python.so", "\0sm_10\0sm_75 sm_90a sm_120 compute_120\0")
    put(rig.site / "nvidia" / "cu13" / "include" / "cusparse.h")
    put(rig.site / "nvidia" / "__init__.py")
    python = read_python(rig.python, rig.environ)
    assert (python.torch.release, python.torch.cuda, python.torch.cxx11_abi) == ("2.11.0+cu130", (13, 0), abi)
    assert python.stack.torch_architectures == ((7, 5), (9, 0), (12, 0))
    assert (python.site, python.wheel_includes) == (str(rig.site), [rig.site / "nvidia" / "cu13" / "include"])
    assert (python.kind, python.writable, python.externally_managed, python.is_embedded) == ("venv", True, False, False)
    assert not (tmp_path / "ran").exists() and not list(rig.site.rglob("*.pyc"))


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize(("start", "expected"), [(0, "(12, 9) []"), (804, "(11, 4) ['driver-too-old']")])
def test_a_newer_libcuda_outranks_an_old_driver_if_it_starts(tmp_path, start, expected):
    rig = Rig(tmp_path)
    rig.gpu(driver="470.57.02", cuda="11.4")
    source = f"int cuInit(int f) {{ return {start}; }} int cuDriverGetVersion(int* v) {{ *v = 12090; return 0; }}"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", put(tmp_path / "a.c", source), "-o", tmp_path / "libcuda.so.1"], check=True
    )
    code = """
from provisioner.machine import gpus
from provisioner.rules.judge import Stack, judge
gpus._ask_nvml = lambda: None
driver = gpus.probe_driver()
stack = Stack(cuda=(12, 9), driver=driver.version, driver_cuda=driver.cuda)
print(driver.cuda, [found.cause for found in judge(stack)])
"""
    libraries = f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    environ = {**os.environ, "PATH": str(rig.bin), "LD_LIBRARY_PATH": libraries}
    assert subprocess.check_output([sys.executable, "-c", code], env=environ, text=True).strip() == expected
