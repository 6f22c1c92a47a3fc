import shlex
from pathlib import PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from provisioner import toml
from provisioner.errors import BadInput
from provisioner.project.settings import KEYS, read_settings, settings_table, with_settings
from provisioner.project.stacks import OWN_KEYS, carry_over, parse_stack_name, table_for


def some(*values):
    return st.lists(st.sampled_from(values), max_size=3)


TABLES = st.fixed_dictionaries(
    {},
    optional={
        "cuda": st.sampled_from(["12", "cu118", "12.9"]),
        "torch": st.sampled_from(["2.5", "v2.10.0"]),
        "python": st.sampled_from(["3.10", "py312"]),
        "toolkit": st.sampled_from(["System", "conda-forge"]),
        "driver": st.sampled_from(["535", "R470", "535.104.05", "576.02"]),
        "platforms": some("linux-64", "Windows"),
        "gpus": some("8.6", "sm_90", "RTX 4090"),
        "with": some("glm", "numpy<2"),
        "channels": some("own", "https://channels.invalid/own/"),
        "exports": some("docker", "GitHub"),
        "scan": st.booleans(),
        "ccache": st.booleans(),
    },
)
VALUES = st.recursive(st.booleans() | st.integers() | st.floats() | st.text(max_size=8), st.lists, max_leaves=3)


@given(TABLES)
def test_what_is_stored_reads_back_the_same(table):
    stored = settings_table(read_settings(table))
    assert settings_table(read_settings(stored)) == stored


@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2))
def test_any_value_is_read_or_refused_with_its_table_named(table):
    try:
        assert settings_table(read_settings(table))["format"] in (1, 2)
    except BadInput as error:
        assert "[tool.provision]" in str(error)


@pytest.mark.parametrize(
    ("table", "cause", "words"),
    [
        ({"format": 4, "future": True}, "newer-format", "reads formats 1 to 3"),
        ({"gpu": ["8.6"]}, "unknown-key", "'gpus'"),
        ({"CUDA": "12"}, "unknown-key", "'cuda'"),
        ({"python": 3.10}, "bad-input", "in quotes"),
        ({"gpus": "8.6"}, "bad-input", "a list"),
        ({"format": 0}, "bad-input", "no release"),
    ],
)
def test_a_mistake_is_named(table, cause, words):
    with pytest.raises(BadInput) as raised:
        read_settings(table)
    (finding,) = raised.value.findings
    assert finding.cause == cause
    assert words in finding.summary + finding.evidence


EXTENSIONS = [
    {"name": "ops", "path": "models/ops", "settings": ["a=b"], "variables": {"A": 'x"\n'}, "editable": False},
    {"name": "far", "git": "ssh://git@git.example/far", "rev": "0" * 40, "subdirectory": "x", "patches": ["far.diff"]},
    {"name": "old", "archive": "old==1.0", "sha256": "0" * 64},
]


@pytest.mark.parametrize(
    ("table", "number"),
    [
        ({"cuda": "12", "torch-from": "conda", "requirements": False, "port": False, "extensions": []}, 1),
        ({"torch-from": "Wheels"}, 2),
        ({"port": True}, 2),
        ({"requirements": True}, 2),
        ({"extensions": EXTENSIONS}, 2),
    ],
)
def test_format_2_is_written_only_where_it_is_used(table, number):
    assert settings_table(read_settings(table))["format"] == number


@given(st.permutations(EXTENSIONS), st.permutations(EXTENSIONS), st.integers(0, 3))
def test_extensions_survive_writing_and_editing(first, second, count):
    text = with_settings("", read_settings({"extensions": first}))
    text = with_settings(text, read_settings({"extensions": second[:count]}))
    assert toml.loads(text)["tool"]["provision"].get("extensions", []) == second[:count]


def test_comments_in_a_list_stay():
    text = '[tool.provision]\nformat = 1\nwith = [\n  # first\n  "glm",  # why\n  "old",\n]\n'
    new = with_settings(text, read_settings({"with": ["glm", "tqdm"]}))
    assert toml.loads(new)["tool"]["provision"]["with"] == ["glm", "tqdm"]
    assert "# first" in new and "# why" in new


def test_extensions_may_be_written_as_tables():
    text = '[tool.provision]\nformat = 2\n\n[[tool.provision.extensions]]\npath = "a"\n\n[tasks]\nx = "y"\n'
    new = toml.loads(with_settings(text, read_settings({"port": True, "extensions": EXTENSIONS})))
    assert new == {"tool": {"provision": {"format": 2, "port": True, "extensions": EXTENSIONS}}, "tasks": {"x": "y"}}


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("ops", "one of path, git and archive"),
        ({"path": "a", "git": "b"}, "one of path, git and archive"),
        ({"path": "..\\up"}, "outside the project"),
        ({"path": "a", "patches": ["C:/fix.diff"]}, "outside the project"),
        ({"path": "a", "varaibles": {}}, "'variables'"),
        ({"path": "a", "variables": {"A": 1}}, "cannot be"),
        ({"path": "a", "rev": "main"}, "only with git"),
        ({"git": "--upload-pack=x"}, "not a git URL"),
        ({"git": "https://me:hunter2@git.example/a"}, "credential"),
    ],
)
def test_a_mistake_in_an_extension_is_named(entry, words):
    with pytest.raises(BadInput) as raised:
        read_settings({"extensions": [entry]})
    assert words in repr(raised.value.findings)
    assert "hunter2" not in repr(raised.value.findings)


def stored_for(text, name):
    table = settings_table(read_settings(table_for(toml.loads(text)["tool"]["provision"], name)))
    return {key: value for key, value in table.items() if key != "format"}


@given(TABLES, TABLES, TABLES)
def test_each_stack_reads_back_its_own_settings(main, first, second):
    # Exports belong to the project.
    tables = [main, *({**table, "exports": main.get("exports", [])} for table in (first, second))]
    text = with_settings("", read_settings(main))
    for table in tables[1:]:
        text = with_settings(text, read_settings(table), "cluster", is_main=False)
        for name, wanted in (("default", main), ("cluster", table)):
            assert stored_for(text, name) == stored_for(with_settings("", read_settings(wanted)), "default")


@given(TABLES, TABLES, TABLES)
def test_a_change_reaches_a_like_stack_and_moves_no_version(before, after, other):
    before, after, other = (settings_table(read_settings(table)) for table in (before, after, other))

    def part(table, *, own):
        return {key: table[key] for key in table.keys() - {"format", "exports"} if (key in OWN_KEYS) == own}

    assert part(carry_over(before, after, other, ()), own=True) == part(other, own=True)
    assert part(carry_over(before, after, before, ()), own=False) == part(after, own=False)
    assert carry_over(before, before, other, ()).keys() == other.keys()


@given(st.text(max_size=40) | st.sampled_from([" Cluster\r", "NUL", "../x", "a b", "-a"]))
def test_a_stacks_name_is_safe_in_a_path_a_script_and_toml_or_is_refused(text):
    try:
        name = parse_stack_name(text)
    except BadInput:
        return
    assert shlex.quote(name) == name == PureWindowsPath(name).name and not PureWindowsPath(name).is_reserved()
    assert toml.loads(f"[{name}]") == {name: {}}
