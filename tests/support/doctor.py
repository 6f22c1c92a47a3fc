"""A stand-in Linux machine for doctor: a real venv, with a torch package and tools that only answer questions."""

import os
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from provisioner.machine import cuda, gpus, survey

PYTHON_TAG = "py{}{}".format(*sys.version_info)
HEADERS = ("cuda_runtime.h", "cusparse.h", "cublas_v2.h", "cusolverDn.h", "thrust/complex.h", "cudnn.h")
ARCHITECTURES = {"11.7": "50 60 70 75 80 86", "11.8": "50 60 70 75 80 86 89 90", "13.0": "75 80 86 89 90 100 120"}

_TORCH = """\
from types import SimpleNamespace
from . import version
__version__ = version.__version__
cuda = SimpleNamespace(is_available=lambda: {gpu}, get_arch_list=lambda: {kernels})
_C = SimpleNamespace(_GLIBCXX_USE_CXX11_ABI=False)
"""
_SMI = """\
case "$1" in
--query-gpu=*) echo "{name}, {driver}, {capability}" ;;
*) echo "| NVIDIA-SMI {driver}   Driver Version: {driver}   CUDA Version: {cuda} |" ;;
esac"""


def put(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def script(path, body):
    put(path, f"#!/bin/sh\n{body}\n").chmod(0o755)
    return path


class Rig:
    """Healthy as it is made: torch 2.5.1 with CUDA 12.4, gcc 12 and an RTX 4090."""

    def __init__(self, root):
        self.root = Path(root)
        self.bin = self.root / "bin"
        self.prefix = self.root / "venv"
        venv.create(self.prefix, symlinks=True)
        self.python = self.prefix / "bin" / "python"
        self.site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(self.prefix)}))
        self.cuda = self.toolkit("12.4")
        self.environ = {"PATH": str(self.bin), "HOME": str(self.root / "home"), "CUDA_HOME": str(self.cuda)}
        self.environ["MAX_JOBS"] = "1"
        self.torch()
        self.gcc("12.3.0")
        self.gpu()
        script(self.bin / "ninja", "echo 1.11.1")

    def torch(self, release="2.5.1", cuda="12.4", gpu=True, kernels="50 60 70 75 80 86 90", then="", builder=""):
        folder = self.site / "torch"
        put(folder / "version.py", f"__version__ = {release!r}\ncuda = {cuda!r}\nhip = None\n")
        put(folder / "__init__.py", _TORCH.format(gpu=gpu, kernels=[f"sm_{each}" for each in kernels.split()]) + then)
        put(folder / "utils" / "__init__.py")
        put(folder / "utils" / "cpp_extension.py", builder)
        return folder

    def toolkit(self, release, name=None):
        root = self.root / (name or f"cuda-{release}")
        listed = " ".join(f"compute_{each}" for each in ARCHITECTURES.get(release, ARCHITECTURES["11.8"]).split())
        answers = f"--list-gpu-arch) printf '%s\\n' {listed} ;;\n*) echo 'release {release}, V{release}.99' ;;"
        script(root / "bin" / "nvcc", f'case "$1" in\n{answers}\nesac')
        major, minor = map(int, release.split("."))
        put(root / "include" / "cuda_runtime_api.h", f"#define CUDART_VERSION {major * 1000 + minor * 10}\n")
        for each in (*(f"include/{each}" for each in HEADERS), "lib64/libcudart.so", "lib64/libcuda.so"):
            put(root / each)
        put(root / "bin" / "nvcc.profile")
        return root

    def use(self, release, torch="2.5.1", **options):
        """A toolkit, and a torch built with it."""
        self.cuda = self.toolkit(release)
        self.environ["CUDA_HOME"] = str(self.cuda)
        self.torch(torch, release, **options)

    def gcc(self, release, names=("gcc", "c++"), glibc=35):
        trial = f"#include <...> search starts here:\n {self.root}/include\nEnd of search list.\n"
        trial += f"LIBRARY_PATH={self.root}/lib\n#define __GLIBC__ 2\n#define __GLIBC_MINOR__ {glibc}"
        answers = f"-dump*) echo {release} ;;\n-x) echo '{trial}' ;;\n*) echo 'gcc (Vendor 1.2-3) {release}' ;;"
        return [script(self.bin / name, f'case "$1" in\n{answers}\nesac') for name in names][-1]

    def gpu(self, name="NVIDIA GeForce RTX 4090", capability="8.9", driver="580.65.06", cuda="13.0"):
        script(self.bin / "nvidia-smi", _SMI.format(name=name, capability=capability, driver=driver, cuda=cuda))

    def no_gpu(self):
        (self.bin / "nvidia-smi").unlink()
        self.torch(gpu=False)

    def package(self, name, release, metadata=""):
        put(self.site / f"{name}-{release}.dist-info" / "METADATA", f"Name: {name}\nVersion: {release}\n{metadata}\n")

    def lock(self, age, python=PYTHON_TAG):
        path = put(self.root / "home" / ".cache" / "torch_extensions" / f"{python}_cu124" / "fused" / "lock")
        os.utime(path, (path.stat().st_mtime - age,) * 2)
        return path

    def variables(self):
        """For `provision(env=...)`: this machine's variables and none of the real one's, nor its GPUs."""
        put(self.root / "own" / "pynvml.py", (Path(__file__).parent / "no_gpu" / "pynvml.py").read_text())
        cleared = {name: None for name in os.environ if name != "LD_LIBRARY_PATH"}
        return (
            cleared
            | self.environ
            | {"PYTHONPATH": self.root / "own", "PYTHONIOENCODING": "utf-8", "PROVISION_TEST_GPU": "1"}
        )


@pytest.fixture
def rig(tmp_path, monkeypatch):
    """For probes that run in this process."""
    made = Rig(tmp_path)
    monkeypatch.setenv("PATH", str(made.bin))
    monkeypatch.setattr(survey, "probe_driver", gpus._ask_nvidia_smi)
    # The real machine's toolkits stay out of it.
    everywhere = cuda.candidates
    monkeypatch.setattr(cuda, "candidates", lambda env: [each for each in everywhere(env) if str(tmp_path) in each[0]])
    return made
