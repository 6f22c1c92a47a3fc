"""What is read of a binary's device code agrees with what a real nvcc was asked for."""

import pytest

from provisioner.machine.binaries import read_binary
from tests.support.cli import provision
from tests.support.trees import write_tree

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("compression", [[], ["-Xfatbin=-compress-all"]])
def test_the_architectures_of_a_real_library(real_project, tmp_path, compression):
    write_tree(tmp_path, {"a.cu": "__global__ void fill(int* x) { *x = 1; }\n"})
    targets = ["compute_75,code=sm_75", "compute_90a,code=sm_90a", "compute_120,code=[sm_120,compute_120]"]
    flags = [*(f"-gencode=arch={each}" for each in targets), *compression, "-shared", "-Xcompiler=-fPIC"]
    provision("run", "nvcc", *flags, tmp_path / "a.cu", "-o", tmp_path / "a.so", cwd=real_project, expect=0)
    assert list(read_binary(tmp_path / "a.so", tmp_path / "a.so").architectures) == ["7.5", "9.0a", "12.0+PTX"]
