"""What `provision build` says before it needs an environment."""

import pytest

from tests.support.cli import provision
from tests.support.trees import write_tree

MANIFEST = {"pixi.toml": "[tool.provision]\n"}


def test_outside_a_project(tmp_path):
    assert provision("build", "--json", cwd=write_tree(tmp_path, {"setup.py": ""}), expect=2).causes == ["no-project"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "provision build knn"), (["./nowhere"], "does not exist"), (["knn", "--jobs", "0"], "--jobs")],
)
def test_bad_input(tmp_path, arguments, message):
    root = write_tree(tmp_path, MANIFEST | {"knn/setup.py": ""})
    assert message in provision("build", *arguments, cwd=root, expect=2).stderr


def test_the_project_is_found_from_the_path_and_must_be_installed(tmp_path):
    write_tree(tmp_path / "project", MANIFEST | {"knn/setup.py": ""})
    assert provision("build", "project/knn", "--json", cwd=tmp_path, expect=4).causes == ["not-installed"]


@pytest.mark.parametrize("words", ["wheel --out dist --python a --python b", "create --cuda 12.8 --cuda=12.9"])
def test_a_repeated_option_is_not_dropped(tmp_path, words):
    assert "is given more than once" in provision(*words.split(), cwd=tmp_path, expect=2).stderr
