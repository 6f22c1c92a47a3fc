"""`provision build` and ccache on a real stack. Few sources include torch/extension.h, which is slow."""

import os
import re
import shutil
import subprocess

import pytest

from tests.support.building import git
from tests.support.cli import provision
from tests.support.trees import write_tree

pytestmark = pytest.mark.slow

KERNEL = "__global__ void one(float* x) { *x = 1; }\nvoid launch(float* x) { one<<<1, 1>>>(x); }\n"
MODULE = """#include <Python.h>
#include <c10/core/Device.h>
#include <cuda.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", 0, -1, 0};
PyMODINIT_FUNC PyInit__C() { c10::Device("cpu"); %s return PyModule_Create(&definition); }
"""
SETUP = """from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
flags = {"cxx": ["-g"], "nvcc": ["-g", %s]}
extension = CUDAExtension("tiny_ops._C", ["module.cpp", "kernel.cu"], extra_compile_args=flags, libraries=["cuda"])
setup(name="tiny-ops", packages=["tiny_ops"], install_requires=["torch<1"], ext_modules=[extension],
      cmdclass={"build_ext": BuildExtension})
"""


class Bench:
    def __init__(self, project, folder):
        self.project, self.source, self.env = project, folder / "tiny ops", {"CCACHE_DIR": folder / "ccache"}
        self.env["PROVISION_WHEELS"] = folder / "store"

    def write(self, files=(), *, flags="", call=""):
        usual = {
            "setup.py": SETUP % flags,
            "module.cpp": MODULE % call,
            "kernel.cu": KERNEL,
            "tiny_ops/__init__.py": "",
        }
        write_tree(self.source, usual | dict(files))
        for path in self.source.iterdir():
            os.utime(path, (1e9, 1e9))  # ccache distrusts a file as new as the compilation.

    def provision(self, *arguments, expect=0, **env):
        return provision(*arguments, cwd=self.project, env=self.env | env, expect=expect)

    def cache(self):
        """Hits so far, and files compiled: misses, and what --force compiled again."""
        counts = dict(map(str.split, self.provision("run", "ccache", "--print-stats").stdout.splitlines()))
        hits = int(counts["direct_cache_hit"]) + int(counts["preprocessed_cache_hit"])
        return hits, int(counts["cache_miss"]) + int(counts["recache"])


@pytest.fixture
def bench(real_project, tmp_path):
    bench = Bench(real_project, tmp_path)
    yield bench
    bench.provision("run", "python", "-m", "pip", "uninstall", "-y", "tiny-ops")


def test_an_extension_builds_imports_and_is_rebuilt_from_the_cache(bench):
    bench.write()
    first = bench.provision("build", bench.source, "--force", "--json")
    [binary] = first.json["binaries"]
    assert (binary["module"], binary["loading"], binary["architectures"]) == ("tiny_ops._C", "loaded", ["9.0"])
    assert first.causes[0] == "requirement-unmet"
    assert "] kernel.cu" in first.stderr
    assert bench.cache() == (0, 2)
    located = bench.provision("run", "python", "-c", "import torch, tiny_ops._C as m; print(m.__file__)").stdout
    assert located.strip() == binary["path"]

    os.remove(binary["path"])
    shutil.rmtree(bench.env["PROVISION_WHEELS"])
    again = bench.provision("build", bench.source, "--no-editable", "--json").json
    assert "site-packages" in again["binaries"][0]["path"]
    assert bench.cache() == (2, 2)
    assert not (bench.source / "build").exists()
    assert bench.provision("build", bench.source, "--no-editable", "--json").json["status"] == "current"
    bench.provision("build", bench.source, "--no-editable", "--force")
    assert bench.cache() == (2, 4)


@pytest.mark.skipif(not shutil.which("clangd"), reason="needs clangd")
def test_clangd_resolves_torch_and_cuda_in_a_kernels_file(bench):
    bench.write()
    git(bench.source, "init", "-q")
    bench.provision("build", bench.source)
    assert "compile_commands" not in git(bench.source, "status", "--porcelain")
    uses_both = "void f(torch::Tensor t) { one<<<1, 1, 0, at::cuda::getCurrentCUDAStream()>>>(t.%s<float>()); }"
    for method, errors in (("data_ptr", 0), ("misspelt", 1)):
        headers = "#include <torch/extension.h>\n#include <ATen/cuda/CUDAContext.h>\n"
        (bench.source / "kernel.cu").write_text(headers + KERNEL + uses_both % method)
        command = ["clangd", "--check=kernel.cu", "--check-locations=0"]
        checked = subprocess.run(command, cwd=bench.source, capture_output=True, text=True)
        assert bool(checked.returncode) == bool(errors) == ("'misspelt'" in checked.stderr), checked.stderr


def test_a_fixed_architecture_is_noticed_and_the_cache_can_be_off(bench):
    bench.write(flags='"-gencode=arch=compute_100,code=sm_100"', call="if (!Py_IsInitialized()) cuInit(0);")
    ran = bench.provision("build", bench.source, "--json", PROVISION_CCACHE="0")
    [binary] = ran.json["binaries"]
    assert binary["architectures"] == ["10.0"]
    assert binary["loading"] == ("loaded" if shutil.which("nvidia-smi") else "loaded-with-stub")
    assert "binary-missing-gpu-arch" in ran.causes
    assert bench.cache() == (0, 0)


def test_a_failure_is_explained_and_its_log_is_kept(bench):
    bench.write({"kernel.cu": "#include <THC/THC.h>\n"})
    ran = bench.provision("build", bench.source, "--json", expect=1)
    assert ran.causes[0] == "torch-api-removed"
    assert ran.json["log"] in ran.stderr
    with open(ran.json["log"], encoding="utf-8") as log:
        lines = log.read().split("\n")
    assert "THC/THC.h: No such file" in lines[int(re.search(r"line (\d+)", ran.json["findings"][0]["evidence"])[1]) - 1]


def test_kernels_that_were_all_left_out_are_noticed(bench):
    bench.write({"kernel.cu": f"#ifdef WITH_CUDA\n{KERNEL}#endif\n"})
    assert "built-without-cuda" in bench.provision("build", bench.source, "--json", expect=1).causes


def test_a_wheel_for_no_named_gpu_runs_on_later_ones(bench):
    manifest = bench.project / "pixi.toml"
    text = manifest.read_text()
    manifest.write_text(re.sub(r"(?m)^gpus = .*\n", "", text))
    bench.write()
    try:
        ran = bench.provision("wheel", bench.source, "--out", bench.source / "dist", "--json")
    finally:
        manifest.write_text(text)
    assert ran.json["wheels"][0]["architectures"] == ["9.0+PTX"]
    assert "it runs on later GPUs too" in ran.text


HOST = """#include "value.h"
#ifndef VAL
#define VAL 1
#endif
__global__ void kernel(int* x) { *x = 1; }
#ifndef __CUDA_ARCH__
int main() { return VAL + HEADER + %d; }
#endif
"""


def test_ccache_never_answers_with_other_code(bench):
    def result(added, **variables):
        bench.write({"host.cu": HOST % added, "late/value.h": "#define HEADER 0"})
        script = 'cd "$0" && $PYTORCH_NVCC -Iearly -Ilate -c host.cu -o host.o && nvcc host.o && ./a.out; echo $?'
        return int(bench.provision("run", "sh", "-c", script, bench.source, **variables).stdout)

    assert [result(0, NVCC_APPEND_FLAGS="-DVAL=42 -G"), result(0), result(5)] == [42, 1, 6]
    assert bench.cache() == (0, 3)
    assert (result(0), bench.cache()) == (1, (1, 3))
    write_tree(bench.source, {"early/value.h": "#define HEADER 10"})
    assert result(0) == 11


def test_floats_take_the_overloads_that_torchs_header_brings(bench):
    root = "#include <torch/extension.h>\ndouble root() { return sqrt(2.f); }\n"
    call = 'auto m = PyModule_Create(&definition); PyModule_AddObject(m, "root", PyFloat_FromDouble(root())); return m;'
    module = "double root();\n" + MODULE % call
    bench.write({"module.cpp": module, "root.cpp": root, "setup.py": (SETUP % "").replace('.cu"', '.cu", "root.cpp"')})
    bench.provision("build", bench.source)
    shown = bench.provision("run", "python", "-c", "import torch, tiny_ops._C as m; print(m.root)")
    assert shown.stdout == "1.4142135381698608\n"


JIT = """from torch.utils.cpp_extension import load
load("tiny", ["host.cpp", "kernel.cu"], build_directory="build", is_python_module=False)
"""
CMAKE = "cmake_minimum_required(VERSION 3.20)\nproject(tiny CXX CUDA)\nadd_library(tiny host.cpp kernel.cu)\n"


@pytest.mark.parametrize("script", ["python jit.py", "cmake -G Ninja -B build && cmake --build build"])
def test_other_builds_use_the_cache(bench, script):
    bench.source = bench.source.with_name("tiny")
    bench.write({"jit.py": JIT, "CMakeLists.txt": CMAKE, "host.cpp": "int host() { return 1; }\n"})
    command = ["run", "sh", "-c", f'cd "$0" && rm -rf build && mkdir build && {script}', bench.source]
    bench.provision(*command)
    hits, misses = bench.cache()
    bench.provision(*command)
    assert misses >= 2
    assert bench.cache()[0] - hits >= 2
