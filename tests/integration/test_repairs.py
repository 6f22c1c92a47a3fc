"""The loop, with real pixi and Python. torch and the other packages are stand-ins."""

import os
import shutil
import subprocess
from contextlib import suppress

import pytest

from tests.integration.test_repository import stored, versions
from tests.support.cli import COMMAND
from tests.support.packages_wheels import Wheel, publish_wheels
from tests.support.team import edit
from tests.support.trees import write_tree

CREATE = ("create", "--cuda=12.9", "--python=3.11", "--gpu=8.6")


@pytest.fixture(scope="module")
def channels(channels, tmp_path_factory):
    folder = shutil.copytree(channels, tmp_path_factory.mktemp("repairs") / "channels")
    wheels = [Wheel("hub", f"1.{minor}", code="fetch = 1" if 1 <= minor <= 3 else "") for minor in range(8)]
    wheels += [Wheel("models", "1.0", requires=("hub",), code="import einops\nfrom hub import fetch")]
    wheels += [Wheel("einops", "1.0"), Wheel("mystery", "1.0"), Wheel("easydict", "1.0", code="import easydict.gone")]
    wheels += [Wheel("gui", "1.0", code="caching = 1"), Wheel("gui", "2.0")]
    publish_wheels(folder / "simple", wheels)
    return folder


@pytest.fixture
def run(user, folder):
    def provision(*arguments, expect=0, cwd=folder):
        return user.provision(*arguments, "--json", "--no-verify", cwd=cwd, expect=expect)

    return provision


def statuses(ran):
    return {each["path"]: each["status"] for each in ran.json["entry_points"]}


def repairs(folder):
    return [f"{each['action']} {each['target']}" for each in stored(folder).get("repairs", ())]


def test_one_command_repairs_and_a_teammate_repeats_it_without_a_search(run, user, folder, tmp_path):
    script = "import torch, models, collections\nopen('trained', 'w')\nprint(collections.Iterable.__name__)"
    ran = run(*CREATE, "--port", cwd=write_tree(folder, {"train.py": script, "requirements.txt": "models"}))
    assert statuses(ran) == {"train.py": "imports"} and "ready:" in ran.stderr and not (folder / "trained").exists()
    assert sorted(repairs(folder)) == ["add einops", "hold hub<=1.3", "restore collections.Iterable"]
    assert versions(folder)["hub"] == "1.3"

    mate = shutil.copytree(folder, tmp_path / "mate", ignore=shutil.ignore_patterns(".pixi"))
    first, second = run("install", cwd=mate), run("install", cwd=mate)
    assert statuses(first) == statuses(second) == {"train.py": "imports"} and "trying" not in first.stderr
    assert "running the imports" in first.stderr and "running the imports" not in second.stderr
    assert user.provision("run", "python", "train.py", cwd=mate, expect=0).stdout == "Iterable\n"

    edit(mate / "train.py", "import torch", "import mystery, torch")
    assert run("install", cwd=mate, expect=1).json["findings"][-1]["fix"] == "provision fix"
    unknown = run("fix", "--yes", cwd=mate, expect=1)
    assert (
        statuses(unknown) == {"train.py": "fails"} and "mystery" not in versions(mate) and "ready" not in unknown.stderr
    )


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "openpty"), reason="only Windows has no pseudo-terminal")
def test_only_a_person_accepts_the_namesake_of_an_unknown_module(run, user, folder):
    run(*CREATE, "--yes", cwd=write_tree(folder, {"train.py": "import torch, mystery"}), expect=1)
    for flags, answer, added in ((["--yes"], "y", []), ([], "n", []), ([], "y", ["add mystery"])):
        master, terminal = os.openpty()
        os.write(master, f"{answer}\n".encode())
        command, streams = [*COMMAND, "fix", "--no-verify", *flags], {"stdin": terminal, "stderr": terminal}
        done = subprocess.run(command, cwd=folder, env=user.variables(), timeout=120, **streams)
        os.close(terminal)
        shown = b""
        with suppress(OSError), open(master, "rb", buffering=0) as screen:
            for line in screen:
                shown += line
        assert (done.returncode, repairs(folder)) == (0 if added else 1, added)
        assert (b"has mystery 1.0: it has no summary" in shown) == (not flags)


@pytest.mark.slow
def test_each_entry_point_gets_its_search_in_one_round_and_starts_as_it_has_to(run, folder):
    files = {"train.py": "import torch\nfrom hub import fetch", "requirements.txt": "hub\ngui", "common.py": ""}
    files["scripts/demo.py"] = "import torch, common\nfrom gui import caching"
    files["tools/test.py"] = "import sys\nsys.path.append('..')\nimport torch, common"
    ran = run(*CREATE, cwd=write_tree(folder, files))
    assert sorted(repairs(folder)) == ["hold gui<=1.0", "hold hub<=1.3"]
    assert ran.stderr.count("running the imports") == 2
    assert {each["path"]: each["why"] for each in ran.json["entry_points"]} == {
        "train.py": "",
        "scripts/demo.py": "with the top folder on PYTHONPATH",
        "tools/test.py": "from the folder tools",
    }


def test_a_dry_run_finds_repairs_without_running_the_projects_code(run, user, folder):
    run(*CREATE, cwd=write_tree(folder, {"notes.txt": ""}))
    marks = f"open({str(folder / 'ran')!r}, 'w')\n"
    files = {"train.py": "import torch, nets, linked", "nets.py": f"{marks}import einops", "a/b/linked.py": marks}
    write_tree(folder, files)
    [site] = folder.glob(".pixi/envs/default/lib/python3.11/site-packages")
    (site / "linked.pth").write_text(str(folder / "a/b"))
    before = set(folder.rglob("*"))
    dry = run("fix", "--dry-run", "--entry=train.py", expect=1)
    assert [(each["target"], each["why"]) for each in dry.json["repairs"]] == [("einops", "nets.py:2 imports einops")]
    edit(folder / "nets.py", "einops", "json")
    assert statuses(run("fix", "--dry-run", "--entry=train.py")) == {"train.py": "unchecked"}
    assert {path for path in set(folder.rglob("*")) - before if not path.is_relative_to(folder / ".pixi")} == set()


@pytest.mark.slow
def test_a_pin_does_not_move(run, folder):
    write_tree(folder, {"train.py": "import torch\nfrom hub import fetch", "requirements.txt": "hub==1.6"})
    [failure] = run(*CREATE, expect=1).json["findings"]
    assert "train.py:2: ImportError: cannot import name 'fetch'" in failure["evidence"] and not repairs(folder)

    write_tree(folder, {"train.py": "import torch, easydict", "requirements.txt": "easydict==1.0"})
    failure = run("update", expect=1).json["findings"][-1]
    assert failure["fix"].startswith("provision add --pypi 'easydict>1.0'    # requirements.txt:1 pins")


@pytest.mark.slow
def test_fix_asks_first_and_what_the_user_removes_stays_removed(run, user, folder):
    run(*CREATE, cwd=write_tree(folder, {"notes.txt": ""}))
    write_tree(folder, {"train.py": "import einops, gpu", "gpu.py": "raise RuntimeError('No CUDA GPUs are available')"})
    assert "entry_points" not in run("install").json
    before = (folder / "pixi.toml").read_text()
    dry = run("fix", "--dry-run", expect=1)
    assert [each["target"] for each in dry.json["repairs"]] == ["einops"] and (
        folder / "pixi.toml"
    ).read_text() == before
    assert run("fix", expect=1).json["findings"][-1]["fix"] == "provision fix --yes" and not repairs(folder)
    assert statuses(run("fix", "--yes")) == {"train.py": "unchecked"} and repairs(folder) == ["add einops"]

    write_tree(folder, {"log": "Traceback (most recent call last):\nModuleNotFoundError: No module named 'cv2'\n"})
    [finding] = user.provision("explain", "log", "--json", cwd=folder).json["findings"]
    assert finding["fix"] == "provision add --pypi opencv-python"
    write_tree(folder, {"log": "Traceback (most recent call last):\nModuleNotFoundError: No module named 'cv2.gui'\n"})
    assert user.provision("explain", "log", "--json", cwd=folder).json["findings"][0]["fix"] == "provision fix"
    write_tree(folder, {"more.py": "import easydict"})
    dry = run("fix", "--dry-run", "--entry", "more.py", expect=1)
    assert dry.json["findings"][-1]["fix"] == "provision fix --yes --entry=more.py"
    assert list(statuses(dry)) == ["train.py", "more.py"]
    run("remove", "einops", expect=1)
    assert run("fix", "--yes", expect=1).json["findings"][-1]["fix"] == "provision add --pypi einops"
