"""Build scripts are run, with a stand-in for torch, to see what they would pass."""

import builtins
from dataclasses import replace
from types import SimpleNamespace

import pytest

from provisioner.port.plan import plan_port
from provisioner.rules.stack import Gpu, Stack
from tests.support.porting import LINUX, WINDOWS, ported
from tests.support.trees import write_tree


def run(script, system="posix"):
    modules = {
        "os": SimpleNamespace(name=system, environ={"TORCH_CUDA_ARCH_LIST": "12.0"}),
        "torch": SimpleNamespace(
            cuda=SimpleNamespace(is_available=bool, device_count=int), version=SimpleNamespace(cuda="13.0")
        ),
    }
    names = {"__builtins__": vars(builtins) | {"__import__": lambda name, *_: modules[name]}}
    exec(script, names)
    return names["f"]


def port(root, script, stack=LINUX):
    return ported(root, script, stack, "setup.py")


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ('f = ["-O3", "-std=c++11", "/std:c++17"]', ["-O3", "-std=c++17", "/std:c++17"]),
        ('é = "é"; f = "-O3 -std=gnu++14".split()', ["-O3", "-std=gnu++17"]),
        ('f = ["-O3", "-gencode", "arch=compute_70,code=sm_70", "-arch=sm_80"]', ["-O3"]),
        ('f = [\n  "-gencode=arch=compute_86,code=sm_86",  # Ampere\n  "-O3",\n]', ["-O3"]),
        ('f = []\nif True:\n  f.append("-gencode")\n  f.append("arch=compute_61,code=sm_61")', []),
        ('f = "-O3 -gencode arch=compute_61,code=sm_61 -g".split()', ["-O3", "-g"]),
        ('f = ["-gencode=arch=compute_75,code=compute_75"]', []),
        ('f = ("-arch", "sm_35", "-O3", "-g")', ("-O3", "-g")),
        ('f = ["-arch=sm_70", "-gencode=arch=compute_90a,code=sm_90a"]', ["-gencode=arch=compute_90a,code=sm_90a"]),
        ('import os\nos.environ["TORCH_CUDA_ARCH_LIST"] = "7.5;8.6"\nf = list(os.environ.values())', ["12.0"]),
        ("import torch\nf = 'cpu'\nif torch.cuda.is_available() and f:\n  f = 'cuda'", "cuda"),
        ("import torch\nf = not torch.cuda.is_available(), torch.cuda.device_count() > 0", (False, True)),
        ("def version():\n  exec(compile('v = 3', 'v', 'exec'))\n  return locals()['v']\nf = version()", 3),
    ],
)
def test_what_a_ported_script_passes(tmp_path, script, flags):
    assert port(tmp_path, script) != script
    assert run((tmp_path / "setup.py").read_text(encoding="utf-8")) == flags


@pytest.mark.parametrize(
    "script",
    [
        'f = ["-std=c++17", "-arch=sm_120"]  # -std=c++14',
        'f = ["-gencode=arch=compute_120,code=sm_120"]',
        'f = ["-gencode=arch=compute_90a,code=sm_90a"]',
        'f = "-std=c++17" if major >= 2 else "-std=c++14"',
        'f = ["-gencode=arch=compute_80,code=sm_80", f"-gencode=arch=compute_{n},code=sm_{n}"]',
        'if torch.cuda.is_available() or os.getenv("FORCE_CUDA", "0") == "1":\n  pass',
        "if torch.cuda.is_available():\n  f = torch.cuda.get_device_capability()",
        'f = dict(extra_compile_args=["-O3", "-Wno-unused"])',
    ],
)
def test_what_stays(tmp_path, script):
    assert port(tmp_path, script) == script


@pytest.mark.parametrize("script", ['f = ("-arch=sm_35", "-O3")', 'f = "-arch=sm_35"', 'f = ["sm_35"]'])
def test_an_architecture_that_cannot_be_taken_out_is_listed(tmp_path, script):
    plan = plan_port(write_tree(tmp_path, {"setup.py": script}), LINUX)
    assert not plan.edits
    assert [(finding.cause, finding.severity) for finding in plan.findings] == [("nvcc-dropped-arch", "error")]


@pytest.mark.parametrize(
    ("stack", "standard"),
    [
        (replace(LINUX, torch=(2, 0)), 14),
        (replace(LINUX, torch=(2, 13)), 17),
        (replace(WINDOWS, torch=(2, 13)), 20),
        (replace(LINUX, torch=(2, 14)), 20),
        (Stack(platform="linux-64"), 17),
    ],
)
def test_the_standard_is_the_one_that_torch_needs(tmp_path, stack, standard):
    assert port(tmp_path, 'f = ["-std=c++11"]', stack) == f'f = ["-std=c++{standard}"]'


@pytest.mark.parametrize(
    "script",
    [
        'f = Extension("x", extra_compile_args=["-std=c++11"])',
        'flags = ["-std=c++11"]\nclass Build(build_ext):\n  opts = flags\nf = setuptools.Extension("x")',
        'old = ["-std=c++11"]\nf = [Extension("x", extra_compile_args=old), CUDAExtension("y", flags=["-std=c++14"])]',
        'def old():\n  return ["-std=c++11"]\nExtension("x", flags=old())\nCppExtension("y", flags=["-std=c++14"])',
        'def plain(f):\n  return Extension("x", flags=f)\nplain(["-std=c++11"])\nCUDAExtension(f=["-std=c++14"])',
        'import torch\nExtension(include_dirs=include_paths(), flags=["-std=c++14"])',
    ],
)
def test_only_what_compiles_against_torch_gets_its_standard(tmp_path, script):
    assert port(tmp_path, script) == script.replace("14", "17")


def test_a_standard_that_a_plain_extension_shares_is_listed(tmp_path):
    script = 'f = ["-std=c++11"]\nExtension("x", flags=f)\nCUDAExtension("y", flags=f)'
    plan = plan_port(write_tree(tmp_path, {"setup.py": script}), LINUX)
    assert not plan.edits and [finding.cause for finding in plan.findings] == ["cxx-standard-too-old"]


@pytest.mark.parametrize("gpus", [(), (Gpu(capability=(9, 0)),)])
@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ('f = ["-gencode=arch=compute_70,code=sm_70", "-gencode", "arch=compute_90,code=sm_90"]', None),
        ('f = "-gencode arch=compute_90,code=sm_90 -gencode arch=compute_70,code=sm_70".split()', None),
        ('import os\nos.environ["TORCH_CUDA_ARCH_LIST"] = "6.1 7.0;9.0+PTX"\nf = [*os.environ.values()]', ["9.0+PTX"]),
    ],
)
def test_only_the_architectures_that_nvcc_refuses_go(tmp_path, script, flags, gpus):
    kept = flags or ["-gencode", "arch=compute_90,code=sm_90"]
    assert run(port(tmp_path, script, replace(LINUX, gpus=gpus))) == kept


@pytest.mark.parametrize(
    "script", ['f = ["-gencode=arch=compute_70,code=[sm_70,sm_90]"]', 'f = ["-arch=compute_70", "-code", "sm_90"]']
)
def test_an_architecture_that_shares_its_flag_is_listed(tmp_path, script):
    plan = plan_port(write_tree(tmp_path, {"setup.py": script}), replace(LINUX, gpus=(Gpu(capability=(9, 0)),)))
    assert not plan.edits and [finding.cause for finding in plan.findings] == ["nvcc-dropped-arch"]


def test_a_plain_extension_keeps_its_architectures_since_torch_passes_none(tmp_path):
    script = 'Extension("x", flags=["-arch=sm_70", "-gencode=arch=compute_90,code=sm_90"])'
    assert port(tmp_path, script) == script.replace('"-arch=sm_70", ', "")
    [finding] = plan_port(tmp_path, LINUX).findings
    assert (finding.cause, finding.severity) == ("binary-missing-gpu-arch", "warning")


@pytest.mark.parametrize("rest", ["import os", "os = 'linux'"])
def test_a_choice_by_system_does_not_break_the_script(tmp_path, rest):
    script = f'{rest if "=" in rest else ""}\nf = dict(extra_compile_args=["-Wextra"])\n{rest}'
    assert run(port(tmp_path, script, WINDOWS)) == run(script)


def test_an_architecture_that_may_be_the_codes_minimum_stays(tmp_path):
    turing_too = replace(LINUX, gpus=(Gpu(capability=(7, 5)), *LINUX.gpus))
    assert port(tmp_path, 'f = ["-arch=sm_80"]', turing_too) == 'f = ["-arch=sm_80"]'


def test_a_script_that_needs_a_gpu_is_listed(tmp_path):
    script = "if torch.cuda.is_available():\n  f = torch.cuda.get_device_capability()"
    [finding] = plan_port(write_tree(tmp_path, {"setup.py": script}), LINUX).findings
    assert (finding.cause, finding.severity) == ("built-without-cuda", "warning")


def test_cmake(tmp_path):
    old = 'find_package(Torch)\nset(CMAKE_CXX_STANDARD 14)\nset(CMAKE_CUDA_FLAGS "${CMAKE_CUDA_FLAGS} -std=c++14")\n'
    assert ported(tmp_path, old, name="CMakeLists.txt") == old.replace("14", "17")


def test_cl_gets_none_of_gccs_flags_and_gcc_keeps_them(tmp_path):
    script = (
        '"""Builds."""\nhost = ["-O3", "-Wno-unused", "-fopenmp", "-funsigned-char", "-DX"]\n'
        'f = dict(extra_compile_args={"cxx": host, "nvcc": ["-O3", "-Xcompiler", "-Wextra", "-Xcompiler=-fPIC"]})\n'
        'host.append("-Wextra")\n'
    )
    new = port(tmp_path, script, WINDOWS)
    assert new.startswith('"""Builds."""')
    assert run(new) == run(script)
    assert run(new, "nt")["extra_compile_args"] == {"cxx": ["/O2", "/openmp", "/J", "-DX"], "nvcc": ["-O3"]}
