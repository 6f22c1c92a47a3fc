"""A driver that cannot run the stack is named before any download, with advice that works."""

import shlex

import pytest

from tests.support.cli import linux_only
from tests.support.existing_python import make_venv

pytestmark = linux_only


def about_the_driver(ran):
    return [finding for finding in ran.json["findings"] if finding["cause"] == "driver-too-old"]


@pytest.mark.parametrize(
    ("driver", "cuda", "asked"),
    [
        ("550.54", "12.4", "--cuda 13.0"),
        ("550.54", "12.4", "--cuda 13 --torch 2.11 --torch-from wheels"),
        ("470.57", "11.4", "--cuda 12.9"),
    ],
)
def test_a_dry_run_warns_and_gives_a_command_for_a_stack_that_runs(reader, folder, driver, cuda, asked):
    old = reader.with_gpu("NVIDIA A10", "8.6", driver=driver, cuda=cuda)
    ran = reader.provision("create", *asked.split(), "--dry-run", "--json", cwd=folder, env=old, expect=0)
    (warning,) = about_the_driver(ran)
    assert not reader.mirror.contacted("nvidia")
    again = reader.provision(*shlex.split(warning["fix"].splitlines()[0])[1:], "--json", cwd=folder, env=old, expect=0)
    assert again.json["platforms"]["linux-64"]["cuda"].startswith(cuda[:2]) and not about_the_driver(again)


def test_nothing_is_said_of_a_stack_for_other_machines(reader, folder):
    old = reader.with_gpu("NVIDIA A10", "8.6", driver="470.57", cuda="11.4")
    for words, more in [(("--platform", "win-64"), {}), ((), {"CONDA_OVERRIDE_CUDA": "12"})]:
        ran = reader.provision("create", "--cuda=12.8", *words, "--dry-run", "--json", cwd=folder, env=old | more)
        assert ran.code == 0 and not about_the_driver(ran)


def test_no_cuda_is_suggested_that_the_driver_cannot_run(reader, folder):
    old = reader.with_gpu("NVIDIA A100", "8.0", driver="470.57", cuda="11.4")
    words = ("create", "--gpu", "A100", "--gpu", "RTX 5090", "--dry-run", "--json")
    fix = reader.provision(*words, cwd=folder, env=old, expect=3).json["findings"][0]["fix"]
    assert "--cuda 12" not in fix and "driver to 570" in fix and "CONDA_OVERRIDE_CUDA=12" in fix
    reader.provision(*words, cwd=folder, env=old | {"CONDA_OVERRIDE_CUDA": "12"}, expect=0)
    reader.provision(*words, cwd=folder, env=reader.with_gpu("NVIDIA A100", "8.0", "570.26", "12.8"), expect=0)


def test_a_pythons_torch_that_the_driver_cannot_run_is_named_with_one_that_it_can(reader, tmp_path):
    old = reader.with_gpu("NVIDIA A10", "8.6", driver="550.54", cuda="12.4")
    venv = make_venv(tmp_path / "venv", "2.10.0+cu130", "13.0")
    (tmp_path / "setup.py").write_text("")
    ran = reader.provision("build", "--python", venv, ".", "--dry-run", "--json", cwd=tmp_path, env=old, expect=0)
    (warning,) = about_the_driver(ran)
    assert "pip install" in warning["fix"] and "cu13" not in warning["fix"]
    assert ran.stderr.index("driver-too-old") < ran.stderr.index("MB to download")
