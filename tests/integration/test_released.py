"""What released commands answer. Later releases may add keys, findings and stages, and change the wording.

tests/fixtures/answers-0.1.json was recorded from commit 0ca5685, and answers-0.2.json from 9d2d66f. Neither is ever
recorded again.
"""

import json
import shutil

import markupsafe._speedups
import pytest

from tests.support.cli import REPOSITORY, Ran
from tests.support.released import REPOSITORY_FILES, needs_python_3_11, offer_packages
from tests.support.team import edit
from tests.support.trees import write_tree

pytest_plugins = ["tests.support.team"]

RELEASES = {path.stem: json.loads(path.read_text()) for path in REPOSITORY.glob("tests/fixtures/answers-*.json")}
LOGS = REPOSITORY / "tests/fixtures/logs"
# Wording, and what depends on the machine. Only their type is kept.
FREE = {"summary", "evidence", "fix", "reasons", "why", "detail", "seconds", "prefix", "download_bytes", "disk_bytes"}
FREE |= {"path", "log", "bytes", "jobs", "what"}

WITHOUT_A_PROJECT = {
    "create": "create --cuda 12.9 --gpu 8.6 --dry-run",
    "create for Windows": "create --platform win-64 --platform linux-64 --cuda 12 --dry-run",
    "create with consent": "create --cuda 11.8 --yes --dry-run",
    "create without consent": "create --cuda 11.8 --dry-run",
    "create with no stack": "create --cuda 11.8 --gpu 12.0 --dry-run",
    "create with bad input": "create --cuda twelve",
    "create offline": "create --offline --dry-run",
    "an unknown flag": "create --nonsense",
    "create with wheels": "create --cuda 12.8 --torch-from wheels --gpu 8.6 --dry-run",
    "clean": "clean",
    "port with no sources": "port --cuda 12.9 --torch 2.10",
    "build with no Python": "build --python absent ops",
    **{f"{verb} with no project": verb for verb in ("add tqdm", "remove tqdm", "wheel --out dist")},
    "list": "list --platform linux-64",
    "explain": "explain gcc-too-new.jit.log",
    "explain a success": "explain success.setup.log",
    "explain no file": "explain absent.log",
    "doctor with no Python": "doctor --python absent",
    "verify with no Python": "verify --python absent",
    **{f"{verb} with no project": verb for verb in ("install", "update", "check", "verify", "build", "export conda")},
}
IN_A_PROJECT = {
    "check": "check",
    "install": "install --no-verify",
    "install offline": "install --offline",
    "install with a toolkit": "install --toolkit somewhere",
    "update": "update --gpu 8.9 --no-install",
    "update a dry run": "update --cuda 12.6 --dry-run",
    "add": "add tqdm --no-install",
    "add what nothing has": "add --conda nowhere --no-install",
    "remove what is not there": "remove tqdm --no-install",
    "export conda": "export conda",
    "export docker": "export docker",
    "export github": "export github",
    "export nonsense": "export nonsense",
    "verify before install": "verify",
    "build a missing folder": "build ./absent",
}
# In this order, in a repository with requirements and an extension.
IN_A_REPOSITORY = {
    "create in a repository": "create --cuda 12.8 --torch-from wheels --python 3.11 --gpu 8.6 --no-install",
    "add an extension": "add --extension ops --no-install",
    "install without building": "install --no-verify --no-build",
    "build a dry run": "build --dry-run",
    "build the one recorded extension": "build",
    "build what is current": "build",
    "build a target": "build ops --force",
    "install with an extension": "install --no-verify",
    "wheel": "wheel ops --out dist",
    "port": "port old",
    "add from PyPI": "add --pypi stray --no-install",
    "remove": "remove stray --no-install",
    "update in a repository": "update --gpu 8.9 --no-install",
    "clean after a build": "clean --all",
}


def stable(value, key=""):
    if key in FREE:
        return type(value).__name__.replace("float", "int")
    if isinstance(value, dict):
        return {name: stable(each, name) for name, each in value.items()}
    return [stable(each) for each in value] if isinstance(value, list) else value


def still_holds(old, new):
    if isinstance(old, dict):
        return isinstance(new, dict) and all(name in new and still_holds(each, new[name]) for name, each in old.items())
    if isinstance(old, list):
        return isinstance(new, list) and all(any(still_holds(each, other) for other in new) for each in old)
    return old == new


def assert_as_released(name, ran):
    answer = {"code": ran.code, "json": stable(ran.json)}
    released = {release: answers[name] for release, answers in RELEASES.items() if name in answers}
    assert released
    for release, old in released.items():
        assert still_holds(old, answer), f"{release}: {old}\nnow: {answer}"


@pytest.mark.parametrize("name", WITHOUT_A_PROJECT)
def test_without_a_project(user, folder, name):
    words = [LOGS / word if word.endswith(".log") else word for word in WITHOUT_A_PROJECT[name].split()]
    assert_as_released(name, user.provision(*words, "--json", cwd=folder))


@pytest.mark.parametrize("name", IN_A_PROJECT)
def test_in_a_project(user, clone, name):
    assert_as_released(name, user.provision(*IN_A_PROJECT[name].split(), "--json", cwd=clone))


@needs_python_3_11
@pytest.mark.slow
def test_in_a_repository(user, folder, tmp_path):
    offer_packages(user, tmp_path)
    write_tree(folder, REPOSITORY_FILES | {"old/a.cpp": "#include <torch/extension.h>\nvoid f() { AT_CHECK(true); }\n"})
    # Any compiled module will do, since the generated stack has no compiler.
    shutil.copy(markupsafe._speedups.__file__, folder / "ops/ops")
    for name, command in IN_A_REPOSITORY.items():
        ran = user.provision(*command.split(), "--json", cwd=folder)
        assert_as_released(name, ran)
        if command == "build":
            # 0.1 had these keys at the top, and 0.2 lost them.
            assert ran.json["extensions"][0].items() <= ran.json.items()


@pytest.mark.parametrize("command", ["doctor", "doctor --markdown"])
def test_doctor_keeps_its_keys(user, onboarded, command):
    """Its values are this machine's."""
    answer = user.provision(*command.split(), "--json", cwd=onboarded).json
    inner = [f"{key}.{each}" for key in ("driver", "python", "torch", "host_compiler") for each in answer.get(key, ())]
    assert_as_released(command, Ran(0, json.dumps([*answer, *inner]), ""))


def test_a_failed_check(user, clone):
    edit(clone / "pixi.toml", 'cuda = "12.9"', 'cuda = "12.6"')
    assert_as_released("a failed check", user.provision("check", "--json", cwd=clone))


def test_a_failed_verify(user, onboarded):
    assert_as_released("a failed verify", user.provision("verify", "--json", cwd=onboarded))


def test_run_gives_the_commands_own_exit_code(user, onboarded):
    user.provision("run", "sh", "-c", "exit 7", cwd=onboarded, expect=7)
    user.provision("run", "no-such-program", cwd=onboarded, expect=2)
