"""Each rule's source fails with a real compiler, and compiles once it is ported."""

import os
import re
import shutil
import subprocess

import pytest

from provisioner.port.copy import ported_copy
from provisioner.rules.stack import Stack
from tests.support import old_sources
from tests.support.cli import provision
from tests.support.trees import write_tree

pytestmark = pytest.mark.slow

LINUX = Stack(platform="linux-64", torch=(2, 10), cuda=(12, 9))
STDINT = "typedef long long int64_t; typedef unsigned long long uint64_t; typedef unsigned short uint16_t;\n"
MAIN = """
#include <iostream>
int main() {
  float a[] = {1, 2, 3, 4, 5, 6}, b[] = {1, 0, 2, 0, 1, 1}, c[] = {1, 1, 1, 1}, y[] = {9, 9};
  on_cpu(a, b, c, y);
  std::cout << c[0] << " " << c[1] << " " << c[2] << " " << c[3] << " " << y[0] << " " << y[1] << " ";
  std::cout << width(at::from_blob(a, {1})) << " " << blocks(513) << " ";
  try { thc_checks(-7); } catch (const c10::Error& error) { std::cout << error.msg(); }
}
"""


def before_and_after(tmp_path, sources, stack, suffix, extra=None):
    old = write_tree(
        tmp_path / "old", {f"{rule}{suffix}": f"{text}\n" for rule, text in sources.items()} | (extra or {})
    )
    copy = ported_copy(old, tmp_path / "new", stack, port=True, root=old)
    assert {(edit.file, edit.rule) for edit in copy.edits} >= {(f"{rule}{suffix}", rule) for rule in sources}
    assert not copy.findings
    return old, copy.folder


@pytest.fixture(scope="module")
def in_stack(real_project):
    """Runs a command line of the shell in a folder, with the stack's variables."""
    listed = provision("run", "env", "-0", cwd=real_project, expect=0).stdout
    variables = dict(entry.split("=", 1) for entry in listed.split("\0") if "=" in entry)
    [torch] = (real_project / ".pixi/envs/default/lib").glob("python3.??/site-packages/torch")
    variables["WITH_TORCH"] = f"-std=c++17 -w -I{torch}/include -I{variables['CUDA_HOME']}/include"
    variables["WITH_TORCH"] += f" -I{real_project}/.pixi/envs/default/include/torch/csrc/api/include"
    variables["LINK_TORCH"] = f"-L{torch}/lib -Wl,-rpath,{torch}/lib -ltorch_cpu -lc10"
    return lambda line, folder: shell(line, folder, variables)


def shell(line, folder, variables=None):
    done = subprocess.run(f"({line}) 2>&1", shell=True, cwd=folder, env=variables, capture_output=True, text=True)
    return done.returncode, done.stdout


def test_torch_rules(tmp_path, in_stack):
    whole = "#include <ATen/ATen.h>\n" + "".join(f'#include "{rule}.h"\n' for rule in old_sources.TORCH) + MAIN
    old, new = before_and_after(tmp_path, old_sources.TORCH, LINUX, ".h", {"all.cpp": whole})
    _, errors = in_stack("$CXX $WITH_TORCH -fsyntax-only -ftrack-macro-expansion=0 all.cpp", old)
    assert set(re.findall(r"(?m)^([\w-]+)\.h:\d+:\d+: error", errors)) == set(old_sources.TORCH)

    # Only what main() reaches is linked, so the program needs no GPU.
    build = "$CXX $WITH_TORCH -ffunction-sections all.cpp -Wl,--gc-sections,--allow-shlib-undefined $LINK_TORCH"
    code, output = in_stack(f"{build} -lc10_cuda -ltorch_cuda -lcudart -o all && ./all", new)
    assert (code, output) == (0, "15 33 11 23 8 20 12 522 n is -7, not positive")


@pytest.mark.parametrize("rule", old_sources.TORCH_HEADERS)
def test_torch_headers(tmp_path, in_stack, rule):
    old, new = before_and_after(tmp_path, {rule: old_sources.TORCH_HEADERS[rule]}, LINUX, ".cpp")
    line = f"$CXX $WITH_TORCH -M {rule}.cpp > /dev/null"
    assert "No such file" in in_stack(line, old)[1]
    assert in_stack(line, new) == (0, "")


@pytest.mark.parametrize("rule", old_sources.CUDA_12)
def test_cuda_12_rules(tmp_path, in_stack, rule):
    fails_then_compiles(in_stack, *before_and_after(tmp_path, {rule: old_sources.CUDA_12[rule]}, LINUX, ".cu"))


@pytest.mark.parametrize("rule", old_sources.CUDA_13)
def test_cuda_13_rules(tmp_path, monkeypatch, rule):
    if tools := os.environ.get("PROVISION_TEST_CUDA13"):
        monkeypatch.setenv("PATH", f"{tools}/bin{os.pathsep}{os.environ['PATH']}")
    if "release 13." not in shell("nvcc --version", tmp_path)[1]:
        pytest.skip("needs nvcc 13 on PATH, or its environment in PROVISION_TEST_CUDA13")
    stack = Stack(platform="linux-64", cuda=(13, 0))
    fails_then_compiles(shell, *before_and_after(tmp_path, {rule: old_sources.CUDA_13[rule]}, stack, ".cu"))


def fails_then_compiles(run, old, new):
    line = "nvcc -std=c++17 -w -arch=sm_90 -ptx *.cu"
    assert "error" in run(line, old)[1]
    assert run(line, new) == (0, "")


@pytest.mark.parametrize("rule", old_sources.WINDOWS)
def test_windows_rules_with_a_stand_in(tmp_path, in_stack, rule):
    """Not cl: MinGW where it is installed, else gcc with Windows' integer types and without glibc's headers."""
    system = write_tree(tmp_path / "system", {"stdint.h": STDINT})
    compiler = shutil.which("x86_64-w64-mingw32-g++") or f"$CXX -nostdinc -I{system}"
    old, new = before_and_after(tmp_path, {rule: old_sources.WINDOWS[rule]}, Stack(platform="win-64"), ".cpp")
    line = f"{compiler} -std=c++17 -fno-operator-names -fsyntax-only {rule}.cpp"
    assert "error" in in_stack(line, old)[1]
    assert in_stack(line, new) == (0, "")


def test_an_error_names_the_line_of_the_users_file(tmp_path, in_stack):
    text = "#include <vector>\n#if 0\nint a;\n#else\nuint32_t b;\n#endif\nint first = one;\nint second = two;\n"
    old = write_tree(tmp_path / "old", {"a.cpp": text})
    patch = "--- a/a.cpp\n+++ b/a.cpp\n@@ -2,3 +2,5 @@\n #if 0\n+int x;\n+int y;\n int a;\n #else\n"
    write_tree(tmp_path, {"more.patch": patch})
    copy = ported_copy(old, tmp_path / "new", LINUX, port=True, patches=[tmp_path / "more.patch"], root=old)
    errors = in_stack("$CXX -fsyntax-only a.cpp", copy.folder)[1]
    assert re.findall(r"a\.cpp:(\d+):\d+: error", errors) == ["7", "8"]
