"""What git makes of a project: which of its files are committed, and which a review folds."""

import shlex

import pytest

from tests.support.building import git
from tests.support.mirror import committed_files
from tests.support.team import CREATE, INSTALL, append
from tests.support.trees import write_tree

pytest_plugins = ["tests.support.team"]
PRIVATE = {".provision/deploy.sh": "mine", ".provision/portable/__pycache__/a.pyc": "", ".github/run.sh": "mine"}


@pytest.mark.parametrize(
    ("where", "rules"),
    [
        ("project/.gitignore", "*.sh\nbuild*\n*.pyc"),
        ("project/.gitignore", ".*\n*.lock\nenv*\n*.toml"),
        ("project/.gitignore", "*\n!*/"),
        (".gitignore", "*.sh\n*.json\n*.pyc\nportable/"),
        (".git/info/exclude", ".provision\n.github\n*.yml"),
    ],
)
def test_a_clone_has_every_generated_file_and_none_that_the_user_ignores(user, tmp_path, where, rules):
    top = write_tree(tmp_path / "top", {f"project/{name}": text for name, text in PRIVATE.items()})
    git(top, "init", "-q")
    (top / where).write_text(rules)
    user.provision(*CREATE, "--no-install", cwd=top / "project", expect=0)
    user.provision("export", "github", cwd=top / "project", expect=0)
    before = committed_files(top / "project")
    user.provision("update", "--no-install", cwd=top / "project", expect=0)
    assert committed_files(top / "project") == before
    git(top, "add", "-A")
    git(top, "commit", "-qm", "Start")
    git(tmp_path, "clone", "-q", "top", "cloned")
    assert set(committed_files(tmp_path / "cloned/project")) == set(before) - set(PRIVATE)
    user.provision("check", cwd=tmp_path / "cloned/project", expect=0)


def test_the_rules_count_before_there_is_a_repository(user, folder, tmp_path):
    write_tree(folder, {".gitignore": "*.sh\n"})
    user.provision(*CREATE, "--no-install", cwd=folder, expect=0)
    for words in (("init", "-q"), ("add", "-A"), ("commit", "-qm", "Start"), ("clone", "-q", ".", "../cloned")):
        git(folder, *words)
    user.provision(*INSTALL, cwd=tmp_path / "cloned", expect=0)


def test_check_names_what_a_later_rule_hides_with_the_command_that_adds_it(user, clone):
    git(clone, "init", "-q")
    append(clone / ".gitignore", "*.sh\n")
    (finding,) = user.provision("check", "--json", cwd=clone, expect=1).json["findings"]
    assert ".provision/activate.sh" in finding["evidence"]
    user.run(*shlex.split(finding["fix"]), cwd=clone)
    user.provision("check", cwd=clone, expect=0)


def test_a_project_in_a_folder_that_is_ignored_whole_is_left_alone(user, clone):
    before = committed_files(clone)
    git(write_tree(clone.parent, {".gitignore": "*\n"}), "init", "-q")
    user.provision("update", "--no-install", cwd=clone, expect=0)
    user.provision("check", cwd=clone, expect=0)
    assert committed_files(clone) == before


def test_a_review_folds_only_data_also_where_an_earlier_release_folded_code(user, clone):
    (clone / ".gitignore").write_text("mine\r\n", encoding="utf-16")
    earlier = ".provision/** text eol=lf linguist-generated=true\n.provision/*.bat text eol=crlf\n"
    (clone / ".gitattributes").write_text(f"{earlier}/Dockerfile linguist-generated=true\n")
    git(clone, "init", "-q")

    def having(attribute, value, names):
        lines = git(clone, "check-attr", attribute, *names).splitlines()
        return {line.split(":")[0] for line in lines if line.endswith(value)}

    assert "UTF-16" in user.provision("export", "docker", cwd=clone, expect=0).stderr
    user.provision("export", "github", cwd=clone, expect=0)
    data = {"pixi.lock", "conda-lock.yml", "environment.yml", ".provision/generated.json"}
    assert having("linguist-generated", "true", committed_files(clone)) == data
    scripts = [".provision/activate.sh", ".provision/activate.bat"]
    assert [having("eol", ending, scripts) for ending in (" lf", " crlf")] == [{name} for name in scripts]
    assert git(clone, "check-ignore", "mine", ".pixi/envs").split() == ["mine", ".pixi/envs"]
    (clone / "environment.yml").write_text("mine\n")
    user.provision("export", "conda", cwd=clone, expect=0)
    names = ["environment.yml", "environment.provision.yml"]
    assert having("linguist-generated", "true", names) == {"environment.provision.yml"}
