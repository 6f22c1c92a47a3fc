"""Running a script's imports and never its body, and restoring removed names, with the Python that runs the tests."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from provisioner.extensions.editable import add_finder
from provisioner.extensions.jit import jit_folders, port_jit_sources
from provisioner.machine.probe import Start, probe_start
from provisioner.portable import restoring
from provisioner.requirements.stepping import nearest_that_works
from provisioner.requirements.undeclared import undeclared_in
from provisioner.rules.removed_python import equivalents
from provisioner.rules.stack import Stack
from provisioner.scan.source import SourceFile
from provisioner.scan.startup import jit_builders, startup_steps
from provisioner.scan.tree import Tree
from provisioner.scan.uses import removed_uses
from tests.support.trees import write_tree


def source(text, path="main.py"):
    return SourceFile.decode(path, text.encode())


def start(root, text, files=(), **more):
    write_tree(root, {"main.py": text, **dict(files)})
    steps = list(map(asdict, startup_steps(source(text))))
    plan = Start(file=str(root / "main.py"), folder=str(root), path=[str(root)], steps=steps, **more)
    return probe_start(Path(sys.executable), plan, os.environ)


def test_the_body_never_runs_but_what_prepares_the_imports_does(tmp_path):
    script = """import os, sys
from pathlib import Path
HERE = os.path.dirname(os.path.abspath(__file__))
sys.path.insert(0, str(Path(HERE) / "lib"))
os.environ["MODE"] = "on"
log = open("touched", "w")
os.remove("data.txt")
Path("data.txt").unlink()
if log: import absent
for each in [1]: os.mkdir("touched")
try:
    import absent
    os.remove("data.txt")
except ImportError:
    os.remove("data.txt")
if __name__ == "__main__":
    import inner
    os.remove("data.txt")
"""
    started = start(tmp_path, script, {"data.txt": "", "lib/inner.py": "import os; os.environ['MODE']"})
    assert not started.faults and str(tmp_path / "lib" / "inner.py") in started.files
    assert (tmp_path / "data.txt").exists() and not (tmp_path / "touched").exists()
    assert not list(tmp_path.rglob("*.pyc"))


def test_each_fault_is_found_behind_whatever_handled_it(tmp_path):
    wrapper = "import sys\ntry:\n  import real\nexcept ImportError:\n  sys.exit('please compile')"
    script = "import wrapper\nfrom json import gone\ntry:\n  import third\nexcept ImportError:\n  exit(1)"
    faults = start(tmp_path, script, {"wrapper.py": wrapper}).faults
    assert [fault.real.absent for fault in faults] == ["real", "json.gone", "third"]
    assert faults[0].real.frames[-1] == (str(tmp_path / "wrapper.py"), 3, "wrapper")
    assert faults[1].real.owner == json.__file__ and not any(fault.lacks for fault in faults)


def test_a_broken_fallback_is_the_fault_and_not_the_optional_module(tmp_path):
    files = {
        "lib.py": "try:\n  import heavy\nexcept ImportError:\n  import light",
        "light.py": "raise TypeError('old')",
    }
    assert [fault.real.text for fault in start(tmp_path, "import lib", files).faults] == ["TypeError: old"]


@pytest.mark.parametrize(
    ("code", "kind", "lacks"),
    [
        ("import os; os._exit(0)", "Crash", ""),
        ("import time; time.sleep(60)", "Hang", ""),
        ("raise RuntimeError('CUDA error: an illegal memory access')", "RuntimeError", ""),
        ("raise RuntimeError('Found no NVIDIA driver on your system')", "RuntimeError", "a GPU"),
        ("raise ImportError('cannot connect to X server')", "ImportError", "a display"),
        ("open('weights.pt')", "FileNotFoundError", "data"),
        (
            "import argparse; p = argparse.ArgumentParser(); p.add_argument('x'); p.parse_args()",
            "SystemExit",
            "its arguments",
        ),
        ("import subprocess; subprocess.run(['ninja', '-v'])", "JitNotAllowed", "a build"),
    ],
)
def test_kinds_of_fault(tmp_path, code, kind, lacks):
    [fault] = start(
        tmp_path, "import lib", {"lib.py": code}, limit=1 if kind == "Hang" else 60, may_compile=False
    ).faults
    assert (fault.real.kind, fault.lacks) == (kind, lacks)


def test_numpys_own_wording_names_the_absent_name(tmp_path):
    files = {"old.py": "raise AttributeError('`np.Inf` was removed in the NumPy 2.0 release. Use `np.inf` instead.')"}
    assert start(tmp_path, "import old", files).faults[0].real.absent == "numpy.Inf"


def test_only_a_function_that_does_nothing_but_compile_is_called():
    loader = "from torch.utils import cpp_extension\ndef get(name):\n  return cpp_extension.load(name, [])"
    user = "def _init():\n  return ops.get('a')\ndef main():\n  ops.get('a')\n  train()\ndef read():\n  load('x')"
    assert jit_builders([source(loader, "ops.py"), source(user, "act.py")]) == [("act.py", "_init")]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("import numpy as np\ndef f(): return np.float(1), np.float32", ["numpy.float"]),
        ("from collections import OrderedDict, Iterable", ["collections.Iterable"]),
        ("from torch._six import string_classes", ["torch._six.string_classes"]),
        ("import torch\ntorch.load(a)\ntorch.load(a, weights_only=True)", ["torch.load(-weights_only)"]),
        ("from torchvision import utils\nutils.save_image(a, range=b)", ["torchvision.utils.save_image(range=)"]),
        ("import torchvision\nif float(torchvision.__version__[:3]) < 0.7: pass", ["torchvision.__version__[:3]"]),
        ("try:\n  from collections import Iterable\nexcept ImportError:\n  pass", []),
        ("from torch import jit\n@jit.script\ndef f(): torch.save(1)", ["torch.jit.script"]),
        ("from skimage.measure import compare_ssim, label", ["skimage.measure.compare_ssim"]),
        ("import np\nnp.float  # numpy.float", []),
    ],
)
def test_uses_of_removed_names(text, names):
    assert [row.name for row, _ in removed_uses(source(text))] == names


def test_names_are_restored_as_their_modules_are_imported(tmp_path):
    files = {"numpy/__init__.py": "def __getattr__(name): raise AttributeError('its own')", "torch/__init__.py": ""}
    files |= {"torchvision/__init__.py": "__version__ = '0.29.2'", "torchvision/transforms/__init__.py": ""}
    files |= {"torchvision/transforms/_functional_tensor.py": "def gray(): return 'gray'"}
    names = ["numpy.float", "collections.Mapping", "torch._six.inf", "torchvision.__version__[:3]", "PIL.Image.LINEAR"]
    pairs = equivalents([*names, "torchvision.transforms.functional_tensor.*", "torch.load(-weights_only)"])
    files["hook.py"] = f"{Path(restoring.__file__).read_text()}\ninstall({pairs!r})"
    files["main.py"] = """import sys, hook
assert "numpy" not in sys.modules
from collections import Mapping
import numpy, torch, torchvision, importlib.util
from torchvision.transforms.functional_tensor import gray
assert not hasattr(numpy, "int") and not hasattr(torch, "load") and not importlib.util.find_spec("PIL")
print(numpy.float("2"), torch._six.inf, gray(), torchvision.__version__, float(torchvision.__version__[:3]) < 0.7)
"""
    done = subprocess.run(
        [sys.executable, "-S", "main.py"], cwd=write_tree(tmp_path, files), capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("2.0 inf gray 0.29.2 False\n", "")


def test_a_restored_compare_ssim_still_takes_the_last_axis_for_channels():
    [(_, expression)] = equivalents(["skimage.measure.compare_ssim"])
    metrics = SimpleNamespace(structural_similarity=lambda a, b, *, channel_axis, **named: channel_axis)
    compare = eval(expression, {"m": {"skimage.metrics": metrics}.get})
    assert (compare(1, 2, multichannel=True, data_range=255), compare(1, 2)) == (-1, None)


def test_a_jit_build_gets_the_ported_copy_only_while_no_source_is_edited(tmp_path, monkeypatch):
    files = {"op/act.py": "from torch.utils.cpp_extension import load\nload('a', [])", "op/a.h": ""}
    root = write_tree(tmp_path / "repo", files | {"op/a.cpp": '#include "a.h"\nvoid f() { AT_CHECK(1); }\n'})
    port_jit_sources(Tree(root), jit_folders(Tree(root)), tmp_path, Stack(torch=(2, 10)))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    load = restoring.with_ported_sources(lambda name, sources: Path(sources[0]))
    copy = load("a", sources=[str(root / "op/a.cpp")])
    assert "TORCH_CHECK" in copy.read_text() and copy.with_name("a.h").exists()
    (root / "op/a.h").write_text("int edited;")
    assert load("a", str(root / "op/a.cpp")) == root / "op/a.cpp"


@given(st.data(), st.integers(1, 300))
def test_the_search_ends_at_the_newest_release_that_works(data, count):
    newest = data.draw(st.integers(0, count - 1))
    oldest = data.draw(st.integers(newest, count - 1))
    guess, tried = data.draw(st.integers(0, count - 1)), []
    found = nearest_that_works(count, guess, lambda at: tried.append(at) or newest <= at <= oldest)
    assert len(tried) == len(set(tried)) <= 20
    assert found == newest or (found is None and oldest < count - 1 and not newest <= guess <= oldest)


def test_two_editable_packages_share_a_namespace(tmp_path):
    site = write_tree(tmp_path, {"a/space/one.py": "", "b/space/two.py": "", "site": None}) / "site"
    for name in "ab":
        add_finder(site, name, {"space": tmp_path / name / "space"})
    code = f"import site; site.addsitedir({str(site)!r}); import space.one, space.two"
    assert subprocess.run([sys.executable, "-c", code], cwd=site).returncode == 0


@pytest.mark.parametrize(("listed", "held"), [("mmcv", ["mmcv<2"]), ("mmcv>=2", []), ("mmcv-full", [])])
def test_a_package_with_no_limits_is_held_at_the_generation_that_the_code_uses(tmp_path, listed, held):
    write_tree(tmp_path, {"requirements.txt": listed, "run.py": "import mmcv\ndef main(): mmcv.Config.fromfile('a')"})
    assert [each.target for each in undeclared_in(tmp_path).repairs(["run.py"])] == held
