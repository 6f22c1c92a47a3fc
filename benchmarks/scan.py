"""Whether scanning and porting take linear time, in the number of files and in the size of one.

    python benchmarks/scan.py [--files 10000] [--bytes 500000]

Each workload is scanned, and ported to a diff, at a tenth of its size and at its full size.
The ratio is of the time for each unit, so a linear scan gives 1 and a quadratic one gives 10.
"""

import argparse
import logging
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from common import verdict

from provisioner.port.needs import scan
from provisioner.port.plan import plan_port
from provisioner.rules.stack import Stack

KERNEL = (
    "// Adds two vectors.\n__global__ void add(float* a, const float* b) { a[threadIdx.x] += b[threadIdx.x]; }\n" * 20
)
DISPATCH = '#if CUDA_VERSION >= 11000\nAT_DISPATCH_ALL_TYPES(x.type(), "add", [&] {});\n#endif\n'
TARGET = Stack(platform="win-64", torch=(2, 11), cuda=(13, 0))
TREE = [
    ("plain.cu", KERNEL),
    ("plain.h", KERNEL),
    ("old.cu", f"#include <glm/glm.hpp>\n{KERNEL}{DISPATCH}"),
    ("model.py", "def forward(x):\n    return x + 1\n" * 50),
    ("image.png", "pixels"),
]
# Text that makes a careless pattern or parser quadratic: a file's name, its start, and what is repeated.
AWKWARD = {
    "edits on one line": ("a.cu", "", "AT_CHECK(é); uint n = THCCeilDiv(M_PI, 2); "),
    "nested calls": ("a.cu", "", "THCudaMalloc(state, "),
    "quoted types": ("a.cu", "#define REG(T) f<T>(#T)\n", "#define TYPE uint\nREG(TYPE); REG(uint);\n"),
    "guarded edits": ("a.cu", "", "#ifdef A\n#include <map>\nTHCudaCheck(x.data_ptr<long>(), FLT_MAX);\n#endif\n"),
    "texture references": ("a.cu", "", "texture<float, 2> image;\n"),
    "dispatched variables": ("a.cu", "x.type();", 'AT_DISPATCH_ALL_TYPES(t, "f", f);\n'),
    "gcc's flags": ("setup.py", "", 'f(extra_cflags=["-O3", "-Wextra"])\n'),
    "guards": ("a.cu", "", DISPATCH),
    "nested guards": ("a.cu", "AT_CHECK\n", "#ifndef A\n"),
    "open dispatches": ("a.cu", "", "AT_DISPATCH_ALL_TYPES(x, "),
    "open comments": ("a.cu", "AT_CHECK ", "/* "),
    "open raw strings": ("a.cu", "AT_CHECK ", 'R"x('),
    "spaces": ("a.cu", "AT_CHECK\n", " "),
    "headers": ("a.cu", "", "#include <THC/THC.h>\n"),
    "flags": ("setup.py", "", 'flags += ["-std=c++14", "-arch=sm_70"]\n'),
    "cmake": ("CMakeLists.txt", "find_package(Torch)\n", "if(A)\nset(CMAKE_CXX_STANDARD 14)\n"),
    "requirements": ("requirements.txt", "", "torch>=2.1\n"),
    "continued lines": ("requirements.txt", "", "a \\\n"),
}


def tree(root: Path, count: int) -> None:
    for index in range(count):
        name, text = TREE[index % len(TREE)]
        folder = root / f"part{index // 2000}" / f"unit{index // 50}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{index}{name}").write_text(text)


def awkward(kind: str, root: Path, size: int) -> None:
    name, start, unit = AWKWARD[kind]
    (root / name).write_text(start + unit * ((size - len(start)) // len(unit.encode())), encoding="utf-8", newline="")


def seconds(fill: Callable[[Path, int], None], size: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder), size)
        best = float("inf")
        for _ in range(2):
            start = time.process_time()
            scan(Path(folder))
            plan_port(Path(folder), TARGET).diff()
            best = min(best, time.process_time() - start)
    return max(best, 1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--bytes", type=int, default=500_000)
    arguments = parser.parse_args()
    files, length = arguments.files, arguments.bytes
    logging.disable(logging.WARNING)
    workloads = [(f"{files} files", tree, files)]
    workloads += [(f"{length // 1000} kB of {kind}", partial(awkward, kind), length) for kind in AWKWARD]
    met = []
    for name, fill, size in workloads:
        small, large = seconds(fill, size // 10), seconds(fill, size)
        met.append(verdict(f"{name} in {large:.2f} s of processor time", large / small / 10, 2))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
