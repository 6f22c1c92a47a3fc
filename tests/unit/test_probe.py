"""The probe that imports modules in a child Python."""

import os
import sys
from pathlib import Path

import pytest

from provisioner.machine.probe import probe_imports
from tests.support.trees import write_tree

MODULES = {
    "good.py": "import sys\nassert not sys.argv[1:]\nopen('ran', 'w').close()",
    "needy.py": "import absent_dependency.part",
    "picky.py": "raise RuntimeError('no GPU')",
    "quitter.py": "raise SystemExit(0)",
    "crasher.py": "import os\nos._exit(7)",
    "sleeper.py": "import time\ntime.sleep(600)",
}


@pytest.fixture
def probe(tmp_path):
    write_tree(tmp_path, MODULES)

    def run(*modules, python=sys.executable, timeout=60, **options):
        return probe_imports(Path(python), modules, os.environ, timeout=timeout, folder=tmp_path, **options)

    return run


def test_every_module_gets_a_result_also_after_a_crash(probe, tmp_path):
    results = probe("needy", "picky", "quitter", "crasher", "good", "probe")
    assert (results["needy"].missing, results["needy"].is_import_error) == ("absent_dependency", True)
    assert (results["picky"].error, results["picky"].is_import_error) == ("RuntimeError: no GPU", False)
    assert "picky.py" in results["picky"].traceback
    assert results["quitter"].error == "SystemExit: 0"
    assert results["crasher"].error == "Python exited with code 7 while importing crasher"
    assert (results["good"].error, Path(results["good"].origin)) == ("", tmp_path / "good.py")
    assert (tmp_path / "ran").exists()
    assert results["probe"].missing == "probe"


def test_a_module_that_hangs_is_given_up(probe):
    results = probe("sleeper", "good", timeout=3)
    assert results["sleeper"].error == "Python did not finish in 3 s while importing sleeper"
    assert not results["good"].error


def test_finding_runs_nothing(probe, tmp_path):
    results = probe("good", "crasher", "absent", find_only=True)
    assert [module for module, result in results.items() if result.error] == ["absent"]
    assert not (tmp_path / "ran").exists()


def test_a_python_that_cannot_begin_fails_every_module(probe, tmp_path):
    assert all("absent" in result.error for result in probe("good", "picky", first=["absent"]).values())
    assert all("while starting" in result.error for result in probe("good", "picky", python=tmp_path / "no").values())
