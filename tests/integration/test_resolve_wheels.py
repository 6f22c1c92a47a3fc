"""Projects on torch's wheels, locked by real pixi against stand-ins for both indexes."""

import json

from provisioner import toml
from tests.support.mirror import committed_files

CREATE = ("create", "--gpu", "8.6", "--no-install", "--json")


def feature(folder, platform, kind):
    target = toml.loads((folder / "pixi.toml").read_text())["feature"]["provision"]["target"][platform]
    return target.get(kind, {})


def test_linux_and_windows_lock_one_torch_with_no_mirrors_address(user, folder, mirror):
    (folder / "model.py").write_text("import torchvision\n")
    both = ("--cuda", "13.0", "--platform", "linux-64", "--platform", "win-64")
    user.provision(*CREATE, *both, cwd=folder, expect=4)
    assert not mirror.contacted("whl")
    ran = user.provision(*CREATE, *both, "--yes", cwd=folder, expect=0)

    assert {(stack["torch_from"], stack["torch"]) for stack in ran.json["platforms"].values()} == {("wheels", "2.11.0")}
    assert feature(folder, "linux-64", "pypi-dependencies") == {
        "numpy": "*",
        "torch": "==2.11.0",
        "torchvision": "==0.26.0",
    }
    windows = feature(folder, "win-64", "pypi-dependencies")
    assert windows["torchvision"] == {"version": "==0.26.0+cu130", "index": f"{user.torch_index}/cu130"}
    assert not {"cudnn", "libcublas-dev"} & set(feature(folder, "linux-64", "dependencies"))
    assert {"cudnn", "libcublas-dev"} <= set(feature(folder, "win-64", "dependencies"))
    files = committed_files(folder)
    assert b"/pytorch-" not in files["pixi.lock"]
    assert not [name for name, content in files.items() if b"127.0.0.1" in content]
    assert json.loads(files[".provision/pypi-names.json"])["pytorch"] == "torch"

    user.provision("check", cwd=folder, expect=0)
    # The manifest now holds the consent.
    user.provision("update", "--no-verify", cwd=folder, expect=0)
    assert committed_files(folder) == files
    assert "cuda = '13.0'" in next(folder.glob(".pixi/envs/default/lib/*/site-packages/torch/version.py")).read_text()


def test_a_project_keeps_its_source_until_told(user, project):
    def update(*flags, expect=0):
        return user.provision("update", "--no-install", "--json", *flags, cwd=project, expect=expect)

    conda = committed_files(project)
    refused = update("--cuda", "12.8", "--torch", "2.8", expect=3)
    way = refused.json["findings"][0]["fix"].splitlines()[0].split()
    assert way[:2] == ["provision", "update"]
    dry = update(*way[2:], "--dry-run").json["moved"]
    for moved in (dry, update(*way[2:]).json["moved"]):
        assert {("pytorch", ""), ("torch (PyPI)", "2.8.0")} <= {(move["name"], move["new"]) for move in moved}
    assert update("--cuda", "12.9", "--torch", "any").json["platforms"]["linux-64"]["torch_from"] == "wheels"
    update("--torch-from", "conda")
    assert committed_files(project).keys() == conda.keys()
    assert "pypi" not in (project / "pixi.toml").read_text() + (project / "pixi.lock").read_text()


def test_a_pypi_package_that_requires_torch_is_locked_beside_condas(user, folder):
    manifest = '[workspace]\nchannels = ["conda-forge"]\nplatforms = ["linux-64"]\n[pypi-dependencies]\nlpips = "*"\n'
    (folder / "pixi.toml").write_text(manifest)
    user.provision(*CREATE, "--cuda", "12.9", cwd=folder, expect=0)
    lock = (folder / "pixi.lock").read_text()
    assert "torchvision-0.25.0" in lock
    assert "/torch-2" not in lock


def test_choosing_reads_only_parts_of_wheels_and_then_works_offline(reader, folder, mirror):
    create = (
        "create",
        "--dry-run",
        "--json",
        "--platform",
        "linux-64",
        "--torch-from",
        "wheels",
        "--with",
        "torchaudio",
    )
    online = reader.provision(*create, cwd=folder, expect=0)
    assert sum(path.stat().st_size for path in reader.home.rglob("simple/**/*") if path.is_file()) < 100_000
    mirror.requests.clear()
    assert reader.provision(*create, "--offline", cwd=folder, expect=0).json["platforms"] == online.json["platforms"]
    assert not mirror.requests


def test_a_dry_run_shows_the_packages_that_come_with_one_more(user, project):
    moved = user.provision("update", "--with", "tqdm", "--dry-run", "--json", cwd=project, expect=0).json["moved"]
    assert [(move["name"], move["old"], move["new"]) for move in moved] == [("tqdm", "", "4.67")]
