import pytest

from provisioner.port.needs import scan
from tests.support.scanning import EXTENSION, needs_of
from tests.support.trees import write_tree

CXX14 = "torch 2.0 or older"
CXX17 = ["torch 2.13 or older on linux", "torch 2.12 or older on windows"]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ('flags = ["-std=c++11"]', ["torch 1.4 or older"]),
        ('CUDAExtension("x", extra_compile_args={"cxx": ["-O3", "-std=c++14"], "nvcc": ["-std=c++14"]})', [CXX14]),
        ('flags = "-O3 -std=gnu++14".split()', [CXX14]),
        ('flags = ["-std=c++14"]\nif debug:\n  flags.append("-g")\nsetup(args=flags)', [CXX14]),
        ('if KIND == "parrots":\n  f = ["-std=c++11"]\nelif KIND == "pytorch":\n  f = ["-std=c++14"]', [CXX14]),
        ('def modules():\n  if getenv("OPS") == "0":\n    return found\n  f = ["-std=c++14"]', [CXX14]),
        ('def std():\n  if os.name == "nt":\n    return []\n  return ["-std=c++14"]', [f"{CXX14} on linux"]),
        ('flags = ["--std=c++17"]', CXX17),
        ('flags = ["/std:c++14"]', [f"{CXX14} on windows"]),
        ('flags = ["-std=c++20"]', ["cuda 12.0 or newer"]),
        (
            'if os.name == "posix":\n  f = ["-std=c++14"]\nelif os.name == "nt":\n  f = ["/std:c++17"]',
            [f"{CXX14} on linux", CXX17[1]],
        ),
        ('f = ["/std:c++17"] if sys.platform.startswith("win") else ["-std=c++17"]', CXX17),
        ('if torch.cuda.is_available() and CUDA_HOME is not None:\n  f = ["-std=c++14"]', [CXX14]),
        ('if os.getenv("FORCE_CUDA", "0") == "1" or wanted:\n  f = ["-std=c++14"]', [CXX14]),
        ('if __name__ == "__main__":\n  setup(flags=["-std=c++14"])', [CXX14]),
        ('if IS_ROCM:\n  f = ["-std=c++20"]\nelse:\n  f = ["-std=c++17"]', CXX17),
        ('if torch.__version__ < "1.8":\n  raise SystemExit\nf = ["-std=c++14"]', [CXX14]),
        ('def extensions():\n  if skip:\n    a = 1\n    print(a)\n    return []\n  f = ["-std=c++17"]', CXX17),
        ('f = ["-gencode", "arch=compute_70,code=sm_70"]', ["cuda 12.9 or older"]),
        ('f = ["-arch=sm_35"]', ["cuda 11.8 or older"]),
        ('f = ["-gencode=arch=compute_86,code=sm_86", "-gencode=arch=compute_89,code=sm_89"]', ["cuda 11.8 or newer"]),
        ('f = ["-arch", "sm_90a"]', ["cuda 12.0 or newer"]),
        ('f = ["-arch=sm_120", "-arch=sm_61"]', ["cuda 12.9 or older", "cuda 12.8 or newer"]),
        ('f = ["-arch=sm_100f"]', ["cuda 12.9 or newer"]),
        ('os.environ["TORCH_CUDA_ARCH_LIST"] = "3.7+PTX;5.0;7.5"', ["cuda 11.8 or older", "cuda 12.9 or older"]),
        ("def version():\n  with open(f) as g:\n    exec(g.read())\n  return locals()['v']", ["python 3.12 or older"]),
        ("import imp", ["python 3.11 or older"]),
        ("from torch.utils.ffi import create_extension", ["torch 0.4 or older"]),
    ],
)
def test_what_a_script_fixes(tmp_path, script, expected):
    assert needs_of(tmp_path, {"setup.py": EXTENSION + script}) == expected


@pytest.mark.parametrize(
    "script",
    [
        '# flags = ["-std=c++14"]',
        'def f():\n  """-std=c++14 was needed once"""',
        'print("-std=c++14 is not supported")',
        'advice = "do not pass -std=c++14 or -arch=sm_35"',
        'if "-std=c++14" in flags:\n  flags.remove("-std=c++14")',
        'flags = [f"-std=c++{standard}", "-std=c++%d" % standard, f"-arch=sm_{number}"]',
        'if parse(torch.__version__) < parse("2.1"):\n  f = ["-std=c++14"]\nelse:\n  f = ["-std=c++17"]',
        'f = "-std=c++17" if TORCH_MAJOR >= 2 else "-std=c++14"',
        'f = "-std=c++14"\nif TORCH_MAJOR >= 2:\n  f = "-std=c++17"',
        'def std():\n  if new_torch():\n    return "-std=c++17"\n  return "-std=c++14"',
        'def std():\n  if torch.__version__ >= "2":\n    return []\n  return ["-std=c++14"]',
        'f = {1: "-std=c++14", 2: "-std=c++17"}[major]',
        'f = new_torch and "-std=c++17" or "-std=c++14"',
        'old = ["-std=c++14"]\nnew = ["-std=c++17"]\nsetup(flags=new if recent else old)',
        'f = os.environ.get("STANDARD", "-std=c++14")',
        'if bare_metal_version < Version("13.0"):\n  f += ["-gencode", "arch=compute_70,code=sm_70"]',
        'for each in ["sm_35", "sm_80"]:\n  if supported(each):\n    f.append(each)',
        'f = [each for each in ["sm_35", "sm_80"] if supported(each)]',
        'f = ["-arch=sm_75", "-gencode=arch=compute_80,code=sm_80"]',
        'f = ["-I/opt/sm_35/include", "-DNAME=sm_35", "kernels/gemm_sm_70.cu", "sm_70.cu"]',
        'os.environ.setdefault("TORCH_CUDA_ARCH_LIST", "3.7")',
        'if "TORCH_CUDA_ARCH_LIST" not in os.environ:\n  os.environ["TORCH_CUDA_ARCH_LIST"] = "3.7"',
        'if sys.platform == "darwin":\n  f = ["-std=c++14"]',
        'if False:\n  f = ["-std=c++14"]',
        "try:\n  import imp\nexcept ImportError:\n  pass",
        'print "Python 2", "-std=c++14"',
        "with open(f) as g:\n  exec(g.read())\nversion = locals()['v']",
        "x = " + "(" * 5000,
    ],
    ids=lambda script: script[:60],
)
def test_what_a_script_leaves_open(tmp_path, script):
    assert needs_of(tmp_path, {"setup.py": EXTENSION + script}) == []


def test_a_jit_script_counts_and_other_python_does_not(tmp_path):
    assert needs_of(tmp_path, {"lint.py": 'flags = ["-std=c++11"]'}) == []
    jit = 'from torch.utils.cpp_extension import load\n\nload("x", extra_cuda_cflags=[\n  "-std=c++14"])'
    [need] = scan(write_tree(tmp_path, {"pkg/ops.py": jit}))
    assert str(need).startswith("pkg/ops.py:4 needs torch 2.0 or older: -std=c++14 is fixed")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import torch\nfrom torchvision.ops import nms", ["torchvision"]),
        ("import torchaudio as audio", ["torchaudio"]),
        ("import os, torchaudio as audio; import torch, torchvision.ops", ["torchaudio", "torchvision"]),
        ("from .torchvision import nms", []),
        ("try:\n  import torchvision\nexcept ImportError:\n  pass", []),
        ("def demo():\n  import torchvision", []),
        ('"""\nimport torchvision\n"""\nimport torchvision_extras', []),
    ],
)
def test_a_package_that_pip_cannot_supply(tmp_path, code, expected):
    assert needs_of(tmp_path, {"pkg/a.py": code, "pkg/b.py": code}) == expected


def test_a_script_is_never_run(tmp_path):
    marker = tmp_path / "ran"
    assert needs_of(tmp_path, {"setup.py": f"open({str(marker)!r}, 'w')\nf = ['-std=c++14']"}) == [CXX14]
    assert not marker.exists()


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        ("set(CMAKE_CXX_STANDARD 14)", [CXX14]),
        ("set_property(TARGET op PROPERTY\n CXX_STANDARD 17)", CXX17),
        ('SET(CMAKE_CUDA_FLAGS "${CMAKE_CUDA_FLAGS} -std=c++14")', [CXX14]),
        ('set(CMAKE_CUDA_ARCHITECTURES "70;86")', ["cuda 12.9 or older", "cuda 11.1 or newer"]),
        ("set(CMAKE_CUDA_ARCHITECTURES 75 120-real)", ["cuda 12.8 or newer"]),
        ("if(NOT WIN32)\nset(CMAKE_CXX_STANDARD 14)\nendif()", [f"{CXX14} on linux"]),
        ("# set(CMAKE_CXX_STANDARD 14)\n#[[\nset(CMAKE_CXX_STANDARD 14)\n]]", []),
        ("if(Torch_VERSION VERSION_LESS 2.1)\nset(CMAKE_CXX_STANDARD 14)\nendif()", []),
        ('message("-std=c++14")', []),
    ],
)
def test_cmake(tmp_path, commands, expected):
    assert needs_of(tmp_path, {"CMakeLists.txt": f"find_package(Torch REQUIRED)\n{commands}"}) == expected


def test_cmake_that_is_not_the_extensions_build(tmp_path):
    assert needs_of(tmp_path, {"CMakeLists.txt": "set(CMAKE_CXX_STANDARD 11) # no Torch"}) == []
    deploy = {"tools/deploy/CMakeLists.txt": "find_package(Torch)\nset(CMAKE_CXX_STANDARD 14)", "setup.py": EXTENSION}
    assert needs_of(tmp_path, deploy) == []
