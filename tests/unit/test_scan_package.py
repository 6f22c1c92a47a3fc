import pytest

from provisioner.scan.package import Package
from provisioner.scan.repository import find_extensions
from provisioner.scan.tree import Tree
from tests.support.scanning import EXTENSION, needs_of
from tests.support.trees import write_tree

ONLY_NAMED = [
    "# from torch.utils import cpp_extension\nsetup(name='plain')\n",
    "setup(name='plain')  # no cpp_extension here\n",
    '"""Unlike ops, this needs no cpp_extension.\nimport numpy\n"""\nsetup(name="plain")\n',
    "print 'Python 2'  # cpp_extension\n",
]


@pytest.mark.parametrize("script", ONLY_NAMED)
def test_a_comment_that_names_cpp_extension_decides_nothing(tmp_path, script):
    files = {"setup.py": script, "ops/setup.py": EXTENSION, "ops/op.cu": "AT_CHECK(x);\n"}
    assert needs_of(tmp_path, files) == ["torch 1.4 or older"]
    package, tree = Package.at(tmp_path), Tree(tmp_path)
    assert (package.is_extension, package.setup_imports) == (False, set())
    assert tree.extension_folders() == ["ops/"]
    assert [extension.source.path for extension in find_extensions(tree).extensions] == ["ops"]


@pytest.mark.parametrize("ending", ["", "print 'Python 2'\n"])
def test_a_setup_script_is_read_even_if_this_python_cannot_parse_it(tmp_path, ending):
    script = "import os, numpy as np\nfrom torch.utils.cpp_extension import *\nCUDAExtension('ops._C', [])\n"
    package = Package(Tree(write_tree(tmp_path, {"my-ext/setup.py": script + ending})), "my-ext")
    assert (package.compiles, package.builds_with_torch) == (True, True)
    assert (package.setup_imports, package.modules) == ({"os", "numpy", "torch"}, {"ops", "my_ext"})


@pytest.mark.parametrize(
    ("text", "buildable"), [("[project]\nname = 'a'\n", True), ("[tool.ruff]  # no [build-system] yet\n", False)]
)
def test_a_pyproject_may_hold_only_settings(tmp_path, text, buildable):
    assert Package.at(write_tree(tmp_path, {"pyproject.toml": text})).is_buildable == buildable
