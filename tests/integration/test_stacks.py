"""Several stacks in one project, with real pixi and gcc. The GPUs and the CUDA packages are stand-ins."""

import json
import re
import shlex
import shutil

import pytest

from provisioner import toml
from provisioner.pixi.lock import read_lock
from tests.integration.test_repository import stored
from tests.support.backend import compiled_package
from tests.support.building import git
from tests.support.mirror import committed_files
from tests.support.packages import Record, publish
from tests.support.packages_wheels import Wheel, publish_setuptools, publish_wheels
from tests.support.team import append, authored, cloned, edit
from tests.support.trees import write_tree

NEW = ("--cuda=13.0", "--torch-from=conda", "--gpu=RTX 5090")
OLD = ("--stack=cluster", "--driver=535", "--cuda=12.6", "--gpu=V100")
SHOW = ("python", "-c", "import ops; print(ops._C.__doc__)")


@pytest.fixture(scope="module")
def channels(channels, tmp_path_factory):
    folder = shutil.copytree(channels, tmp_path_factory.mktemp("stacks") / "channels")
    publish_setuptools(folder / "simple")
    tools = [("2024.3", "12.6"), ("2025.3", "13.0"), ("2026.1", "13.2")]
    records = [Record("nsight-compute", version, depends=(f"cuda-version {cuda}.*",)) for version, cuda in tools]
    records.append(Record("cuda-gdb", "13.0", depends=("cuda-version 13.0.*",)))
    publish(folder / "conda-forge/linux-64", records)
    publish(folder / "lab/linux-64", [Record("ours", "1.0")])
    publish(folder / "lab/noarch", [])
    publish_wheels(folder / "simple", [Wheel("plain", "1.0"), Wheel("plain", "2.0"), Wheel("acme", "99.0")])
    publish_wheels(folder / "private", [Wheel("acme", "1.0")])
    return folder


@pytest.fixture(scope="module")
def made(tmp_path_factory, channels, pixi_program):
    return authored(tmp_path_factory.mktemp("two"), channels, pixi_program, ("create", *NEW), ("create", *OLD))


@pytest.fixture
def lab(made, tmp_path):
    return cloned(made, tmp_path / "lab")


@pytest.fixture
def machines(user):
    return {
        "default": user.with_gpu("NVIDIA GeForce RTX 5090", "12.0"),
        "cluster": user.with_gpu("Tesla V100", "7.0", "535.104", "12.2"),
    }


def locked(root, stack, name):
    package = read_lock(root / "pixi.lock", stack).packages["linux-64"].get(name)
    return package and package.version


def test_each_machine_takes_the_stack_that_suits_it_and_says_so(user, lab, machines):
    assert stored(lab)["format"] == 3 and stored(lab)["stacks"]["cluster"]["driver"] == "535"
    user.provision("check", cwd=lab, expect=0)
    before = committed_files(lab)
    for name, gpus in (("cluster", "7.0"), ("default", "12.0")):
        missing = user.provision("run", "true", cwd=lab, env=machines[name], expect=4)
        assert f"provision install --stack {name}" in missing.stderr
        ran = user.provision("install", "--no-verify", "--json", cwd=lab, env=machines[name], expect=0)
        assert ran.json["stack"] == name and f"using the stack {name}, which suits" in ran.stderr
        shown = ("printenv", "TORCH_CUDA_ARCH_LIST")
        assert user.provision("run", *shown, cwd=lab, env=machines[name], expect=0).stdout == f"{gpus}\n"
        assert user.pixi("run", "-e", name, *shown, cwd=lab) == f"{gpus}\n"
        assert user.run("bash", "-c", ". .provision/activate.sh; " + " ".join(shown), cwd=lab) == f"{gpus}\n"
    assert user.provision("run", "--stack=Cluster", *shown, cwd=lab, env=machines["default"]).stdout == "7.0\n"
    assert user.provision("run", "--stack=clustre", "true", cwd=lab, expect=2).stderr.count("default, cluster") == 1
    [error, *_] = user.provision("install", "--stack=default", "--json", cwd=lab, env=machines["cluster"]).json[
        "findings"
    ]
    assert error["fix"].startswith("provision install --stack cluster\n")
    assert committed_files(lab) == before


def test_a_repair_names_the_stacks_that_were_not_tried(user, lab):
    write_tree(lab, {"train.py": "from collections import Iterable\n"})
    user.provision("update", "--port", "--entry=train.py", "--no-install", cwd=lab, expect=0)
    ran = user.provision("fix", "--stack=cluster", "--yes", "--no-verify", "--json", cwd=lab, expect=0)
    assert [each["fix"] for each in ran.json["findings"] if "not tried" in each["summary"]] == [
        "provision fix --stack default"
    ]


def test_a_change_reaches_every_stack_and_moves_none(user, lab, machines):
    torches = [locked(lab, name, "pytorch") for name in machines]
    ran = user.provision("add", "tqdm", "ncu", "--no-verify", "--json", cwd=lab, env=machines["cluster"], expect=0)
    assert ran.json["stack"] == "cluster" and not (lab / ".pixi/envs/default").exists()
    assert [locked(lab, name, "nsight-compute") for name in machines] == ["2025.3", "2024.3"]
    assert [locked(lab, name, "pytorch") for name in machines] == torches
    user.provision("check", cwd=lab, expect=0)

    user.provision("remove", "ncu", "--no-install", cwd=lab, expect=0)
    user.provision("update", "--stack=cluster", "--torch=2.5", "--with=glm", "--no-install", cwd=lab, expect=0)
    assert [locked(lab, name, "pytorch") for name in machines] == [torches[0], "2.5.1"]
    user.provision(
        "update",
        "--with=cmake",
        "--no-ccache",
        "--platform=linux-aarch64",
        "--cuda=12.9",
        "--no-install",
        cwd=lab,
        expect=0,
    )
    assert [locked(lab, name, "glm") for name in machines] == [None, "1.0"]
    assert stored(lab)["stacks"]["cluster"]["with"] == ["glm", "cmake"] and not locked(lab, "cluster", "ccache")
    assert list(read_lock(lab / "pixi.lock", "cluster").packages) == ["linux-64"]
    user.provision("check", cwd=lab, expect=0)
    assert not list(lab.glob("*.bak"))


def test_what_moves_in_another_stack_is_shown(user, lab):
    user.provision("update", "--stack=cluster", "--torch=2.5", "--no-install", cwd=lab, expect=0)
    edit(lab / "pixi.toml", 'torch = "2.5"', 'torch = "2.7"')
    again = shutil.copytree(lab, lab.with_name("again"))
    shown = user.provision("update", "--with=glm", "--no-install", cwd=lab, expect=0).stdout
    assert "Moved in cluster" in shown and "if you have any: provision build --stack cluster" in shown
    result = user.provision("update", "--with=glm", "--no-install", "--json", cwd=again, expect=0).json
    other = result["other_stacks"]["cluster"]
    assert ("pytorch", "2.5.1", "2.7.1") in [(each["name"], each["old"], each["new"]) for each in other["moved"]]
    assert other["rebuild"] and not result["rebuild"]


def test_update_adds_a_stack_unless_its_name_looks_misspelt(user, lab):
    ran = user.provision("update", "--stack=clustr", "--torch=2.5", "--no-install", cwd=lab, expect=2)
    assert "--stack cluster\n" in ran.stderr and "provision create --stack clustr " in ran.stderr
    user.provision("update", "--stack=laptop", *NEW, "--no-install", cwd=lab, expect=0)
    assert list(stored(lab)["stacks"]) == ["cluster", "laptop"]


def test_a_tool_goes_to_the_platforms_that_have_it_and_a_stack_that_it_does_not_fit_is_named(user, lab, folder):
    [error] = user.provision("add", "cuda-gdb", "--no-install", "--json", cwd=lab, expect=3).json["findings"]
    assert "CUDA 12.6" in error["summary"] and "update --stack cluster --with cuda-gdb" in error["fix"]
    user.provision("create", "--cuda=13.0", "--platform=linux-64,win-64", "--yes", "--no-install", cwd=folder, expect=0)
    for verb, wanted in (("add", "13.0"), ("add", "13.0"), ("remove", None)):
        user.provision(verb, "cuda-gdb", "--no-install", cwd=folder, expect=0)
        assert locked(folder, "default", "cuda-gdb") == wanted


def test_a_new_channel_a_private_index_and_an_overridden_pin_reach_every_stack_at_once(user, lab, mirror):
    write_tree(lab, {"requirements.txt": "plain==1.0"})
    user.provision("update", "--requirements", "--no-install", cwd=lab, expect=0)
    private = {"PIP_EXTRA_INDEX_URL": f"{mirror.url}private"}
    user.provision("add", "lab::ours", "plain>=2", "acme", "--no-install", cwd=lab, env=private, expect=0)
    for name in ("default", "cluster"):
        wheels = read_lock(lab / "pixi.lock", name).wheels["linux-64"]
        assert (locked(lab, name, "ours"), wheels["plain"].version, wheels["acme"].version) == ("1.0", "2.0", "1.0")
    assert not mirror.contacted("simple/acme") and not list(lab.glob("**/*.bak"))
    user.provision("check", cwd=lab, expect=0)


def test_a_private_package_that_was_typed_into_the_manifest_is_never_looked_for_publicly(user, lab, mirror):
    append(lab / "pixi.toml", '\n[pypi-dependencies]\nacme = "*"\n')
    user.provision("update", "--no-install", cwd=lab, env={"PIP_EXTRA_INDEX_URL": f"{mirror.url}private"}, expect=0)
    assert read_lock(lab / "pixi.lock", "cluster").wheels["linux-64"]["acme"].version == "1.0"
    assert not mirror.contacted("simple/acme")


def test_a_failure_in_one_stack_leaves_all_as_they_were(user, lab):
    edit(lab / "pixi.toml", 'cuda = "12.6"', 'cuda = "13.0"')
    [stale] = user.provision("check", "--json", cwd=lab, expect=1).json["findings"]
    assert stale["summary"].startswith("stack cluster: ")
    before = committed_files(lab)
    ran = user.provision("update", "--with=glm", "--no-install", "--json", cwd=lab, expect=3)
    assert "V100" in ran.json["findings"][0]["summary"] and "--stack cluster" in ran.json["findings"][0]["fix"]
    assert committed_files(lab) == before


def test_a_stack_goes_when_its_table_does(user, lab):
    text = (lab / "pixi.toml").read_text()
    (lab / "pixi.toml").write_text(
        text[: text.index("[tool.provision.stacks")] + text[text.index("[feature.provision-") :]
    )
    user.provision("check", cwd=lab, expect=1)
    user.provision("update", "--no-install", cwd=lab, expect=0)
    assert "cluster" not in (lab / "pixi.toml").read_text() and not (lab / ".provision/stacks").exists()
    assert stored(lab)["format"] == 1 and not re.search("cluster|pytorch-2.7", (lab / "pixi.lock").read_text())
    user.provision("check", cwd=lab, expect=0)


@pytest.mark.parametrize("asked", [("--gpu=RTX 5090", "--gpu=V100", "--driver=470"), ("--gpu=12.0", "--gpu=3.7")])
def test_where_no_one_stack_serves_the_message_gives_two(user, folder, asked):
    [error] = user.provision("create", *asked, "--no-install", "--json", cwd=folder, expect=3).json["findings"]
    commands = error["fix"].partition("\nor: ")[0].splitlines()
    assert len(commands) == 2 and "--stack older" in commands[1]
    for command in commands:
        user.provision(*shlex.split(command)[1:], cwd=folder, expect=0)
    assert locked(folder, "older", "cuda-nvcc") == "11.8.89" and locked(folder, "default", "cuda-nvcc") > "12.8"
    user.provision("check", cwd=folder, expect=0)


def test_a_project_may_have_only_named_stacks_and_environments_of_its_own(user, folder, machines):
    user.provision("create", *OLD, "--no-verify", cwd=folder, env=machines["default"], expect=0)
    edit(folder / "pixi.toml", "[environments]\n", "[environments]\nmine = []\n")
    assert "named mine" in user.provision("create", "--stack=mine", *NEW, cwd=folder, expect=2).stderr
    ran = user.provision("create", "--stack=laptop", *NEW, cwd=folder, env=machines["cluster"], expect=0)
    assert "does not suit this machine; on one that it suits: provision install --stack laptop" in ran.stdout
    assert list(stored(folder)["stacks"]) == ["cluster", "laptop"] and "cuda" not in stored(folder)
    edit(folder / "pixi.toml", "mine = []", 'mine = ["provision-laptop"]')
    user.provision("add", "tqdm", "--no-install", cwd=folder, expect=0)
    for environment, gpus in (("default", "7.0\n"), ("mine", "12.0\n")):
        assert user.pixi("run", "-e", environment, "printenv", "TORCH_CUDA_ARCH_LIST", cwd=folder) == gpus
    user.provision("create", "--cuda=12.9", "--gpu=8.6", "--no-install", cwd=folder, expect=0)
    assert toml.loads((folder / "pixi.toml").read_text())["environments"]["default"] == ["provision"]
    user.provision("check", cwd=folder, expect=0)


@pytest.mark.slow
@pytest.mark.parametrize("by_path", [False, True])
def test_binaries_stay_apart_and_wheel_builds_for_every_stack(user, lab, machines, by_path):
    init = "import ctypes, glob\nctypes.CDLL(glob.glob(__path__[0] + '/_C*.so')[0])\n" * by_path + "from . import _C\n"
    write_tree(lab, compiled_package("ops", init=init))
    git(lab, "init", "-q")
    user.provision("add", "--extension", ".", "--no-install", cwd=lab, expect=0)
    ran = user.provision("wheel", "--out=../dist", "--json", cwd=lab, env=machines["cluster"], expect=0)
    assert [(each["stack"], each["version"], each["binaries"][0]["loading"]) for each in ran.json["wheels"]] == [
        ("default", "1.0+cu130torch2.10", "loaded"),
        ("cluster", "1.0+cu126torch2.7", "loaded"),
    ]
    for machine in machines.values():
        user.provision("install", "--no-verify", cwd=lab, env=machine, expect=0)
    assert not list(lab.glob("ops/*.so"))
    append(lab / "ops/__init__.py", "print('edited')\n")
    for name, gpus in (("default", "12.0"), ("cluster", "7.0")):
        shown = user.provision("run", *SHOW, cwd=lab, env=machines[name], expect=0).stdout
        assert shown == "edited\n" * (not by_path) + f"kernel for {gpus}\n"
    [entry] = json.loads((lab / "compile_commands.json").read_text())
    assert entry["file"] == str(lab / "m.c") and '-DGPUS="7.0"' in entry["arguments"]
    assert "compile_commands" not in git(lab, "status", "--porcelain")


@pytest.mark.slow
def test_wheels_of_one_name_for_different_gpus_get_a_folder_each(user, lab):
    write_tree(lab, compiled_package("ops"))
    user.provision("create", "--stack=hopper", *NEW[:2], "--gpu=H100", "--no-install", cwd=lab, expect=0)
    user.provision("add", "--extension", ".", "--no-install", cwd=lab, expect=0)
    user.provision("wheel", "--out=../dist", cwd=lab, expect=0)
    dist = lab.with_name("dist")
    assert sorted((path.parent.name, path.name.split("-")[1]) for path in dist.rglob("*.whl")) == [
        ("default", "1.0+cu130torch2.10"),
        ("dist", "1.0+cu126torch2.7"),
        ("hopper", "1.0+cu130torch2.10"),
    ]
