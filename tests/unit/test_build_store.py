"""The store's key, the layout of an editable install, and the store itself."""

import os
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from provisioner.errors import BadInput
from provisioner.extensions.backend import Command, Observed
from provisioner.extensions.cache import store
from provisioner.extensions.cache.inputs import Places, find_inputs
from provisioner.extensions.cache.key import Locations, Recipe, store_key, variables_digest
from provisioner.extensions.cache.record import Inputs, WheelRecord
from provisioner.extensions.cache.snapshot import Snapshot
from provisioner.extensions.editable import find_layout
from provisioner.state import file_digest
from tests.support.cli import linux_only
from tests.support.trees import write_tree

WORDS = st.text("abcXYZ019=._", min_size=1, max_size=6)
PATHS = st.lists(st.text("abc é.", min_size=1, max_size=5), min_size=1, max_size=3).map(
    lambda parts: "/h/" + "/".join(parts)
)
STACK = {"torch": "2.11.0+cu130", "compilers": ["13.0.88", "12.4.0"], "python": "3.12"}
RECIPE = Recipe(source="", settings=[], variables={}, port="", patches=[])
HERE = Locations(stack=["/env"], checkout="/repo")


def activated(checkout):
    env = f"{checkout}/.pixi/envs/default"
    variables = {
        "CFLAGS": f"-O2 -isystem {env}/include -I{checkout}/common",
        "CPATH": os.pathsep.join([f"{env}/provision/cuda-{len(env):08x}/include", f"{checkout}/include"]),
        "NVCC_PREPEND_FLAGS": f"-ccbin={env}/bin/c++",
        "CUDA_HOME": env,
        "PWD": checkout,
    }
    return variables, Locations(stack=[env], checkout=checkout)


@given(PATHS, PATHS, st.dictionaries(st.sampled_from(["MAX_JOBS", "HOME", "TERM", "PATH"]), WORDS))
def test_the_key_holds_no_checkout_and_nothing_of_the_machine(one, other, noise):
    variables, where = activated(other)
    assert store_key(STACK, RECIPE, *activated(one)) == store_key(STACK, RECIPE, variables | noise, where)


CHANGES = {
    **{name: lambda word, name=name: ({**STACK, name: word}, RECIPE, {}) for name in STACK},
    **{name: lambda word, name=name: (STACK, replace(RECIPE, **{name: word}), {}) for name in ("source", "port")},
    **{
        name: lambda word, name=name: (STACK, replace(RECIPE, **{name: [word]}), {}) for name in ("settings", "patches")
    },
    "variables": lambda word: (STACK, replace(RECIPE, variables={"OWN": word}), {}),
    **{
        name: lambda word, name=name: (STACK, RECIPE, {name: word})
        for name in ("TORCH_CUDA_ARCH_LIST", "CXXFLAGS", "NVCC_APPEND_FLAGS", "CL", "CPATH", "LDFLAGS")
    },
}


@given(st.tuples(st.sampled_from(list(CHANGES)), WORDS), st.tuples(st.sampled_from(list(CHANGES)), WORDS))
def test_whatever_decides_the_bytes_changes_the_key(one, other):
    assume(one != other and not {one[1], other[1]} & set(map(str, STACK.values())))
    keys = {store_key(*CHANGES[part](word), HERE) for part, word in (one, other)}
    assert len(keys | {store_key(STACK, RECIPE, {}, HERE)}) == 3


def test_flags_said_twice_are_the_same_and_their_order_is_not():
    def key(flags):
        return store_key(STACK, RECIPE, {"CFLAGS": flags}, HERE)

    assert key("-O2 -isystem /env/a -O2 -isystem /env/a -g") == key("-O2 -isystem /env/a -g")
    assert (
        len(
            set(
                map(
                    key,
                    [
                        "-O2 -O3",
                        "-O3 -O2",
                        "-O2 -O3 -O2",
                        "-I/repo/a",
                        "-I/repo/b",
                        "-I/repository/a",
                        "-I/env/a",
                        "-I/env/b",
                    ],
                )
            )
        )
        == 8
    )


def test_a_script_that_goes_through_all_variables_depends_on_all_but_the_sessions():
    def counts(name, names):
        return variables_digest(names, {name: "1"}, HERE) != variables_digest(names, {}, HERE)

    assert [counts(name, ["*"]) for name in ("ANY", "TERM", "MAX_JOBS")] == [True, False, False]
    assert [counts(name, ["USER", "MAX_JOBS"]) for name in ("ANY", "USER", "MAX_JOBS")] == [False, True, False]


@pytest.mark.parametrize(
    ("sources", "packages"),
    [
        ({"src/pkg/__init__.py": "", "src/pkg/a.py": "a", "tests/__init__.py": ""}, {"pkg": "src/pkg"}),
        ({"__init__.py": "", "a.py": "a"}, {"pkg": "."}),
        ({"pkg/__init__.py": "", "pkg/a.py": "before a patch"}, None),
        ({"pkg/__init__.py": "", "elsewhere/deep/a.py": "a"}, None),
    ],
)
def test_where_a_wheels_packages_came_from(tmp_path, sources, packages):
    wheel = write_tree(tmp_path / "w", {"pkg/__init__.py": "", "pkg/a.py": "a", "pkg/_C.so": "", "bare/_C.so": ""})
    layout = find_layout(wheel, write_tree(tmp_path / "s", sources), sources, (), {})
    assert (layout and layout.packages) == packages
    assert not layout or list(layout.placed) == ["pkg/_C.so"]


KEY = "0" * 32


@pytest.fixture
def shelf(tmp_path, monkeypatch):
    class Shelf:
        folder = tmp_path / "shared"

        def put(self, text, key=KEY):
            wheel = write_tree(tmp_path / str(threading.get_ident()), {"x.whl": text}) / "x.whl"
            empty = dict.fromkeys(("requires", "binaries", "packages", "variable_names"), ())
            facts = {"name": "x", "version": text[:3], "wheel": wheel.name, "sha256": file_digest(wheel)}
            record = WheelRecord(**empty, **facts, inputs=Inputs(), variables="", layout=None)
            store.put(key, record, wheel, lambda earlier: earlier.version == record.version)

        def get(self, version, key=KEY):
            found = store.find(key, lambda record: record.version == version, tmp_path)
            return found and (tmp_path / "x.whl").read_text()

    monkeypatch.setenv("PROVISION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PROVISION_WHEELS", str(Shelf.folder))
    return Shelf()


@pytest.mark.parametrize("damage", [("x.whl", b"on"), ("record.json", b"{"), ("record.json", b"[]"), ("x.whl", None)])
def test_a_damaged_entry_is_a_miss_and_can_be_stored_again(shelf, damage):
    shelf.put("one")
    [file] = shelf.folder.rglob(damage[0])
    file.unlink() if damage[1] is None else file.write_bytes(damage[1])
    assert shelf.get("one") is None
    shelf.put("one")
    assert shelf.get("one") == "one"


def test_a_forced_build_replaces_the_stored_one(shelf):
    shelf.put("one, stale")
    shelf.put("one, fresh")
    assert shelf.get("one") == "one, fresh"
    assert len(list(shelf.folder.rglob("*.whl"))) == 1


def test_writers_at_once(shelf):
    writers = [threading.Thread(target=shelf.put, args=(text,)) for text in ["one", "two"] * 4]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, writers))
    assert (shelf.get("one"), shelf.get("two")) == ("one", "two")


def test_a_shared_folder_does_not_stay_empty_because_the_user_has_the_wheel(shelf, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("PROVISION_WHEELS")
        shelf.put("one")
    assert shelf.get("one") is None


@linux_only
def test_where_the_shared_folder_cannot_be_written_the_users_own_is_used(shelf, tmp_path):
    shelf.folder.write_text("a file, which not even root can make a folder in")
    shelf.put("one")
    assert shelf.get("one") == "one"
    assert list((tmp_path / "cache").rglob("*.whl"))


def test_the_least_recently_used_go_first_and_other_files_stay(shelf, monkeypatch):
    monkeypatch.setenv("PROVISION_WHEELS_GB", "0.000025")
    write_tree(shelf.folder, {"mine/notes/big.txt": "x" * 30_000})
    shelf.put("one" * 3000)
    shelf.put("two" * 3000, key="1" * 32)
    for entry in shelf.folder.glob("*/*"):
        os.utime(entry, (1, 1))
    assert shelf.get("one")
    shelf.put("new" * 3000)
    shelf.put("big" * 10_000)
    assert [bool(shelf.get(version)) for version in ("one", "new", "big")] == [True, True, False]
    assert not shelf.get("two", key="1" * 32)
    assert (shelf.folder / "mine/notes/big.txt").exists()
    monkeypatch.setenv("PROVISION_WHEELS_GB", "ten")
    with pytest.raises(BadInput):
        store.size_limit()


def test_ninjas_list_of_headers_is_a_command_with_no_words(tmp_path):
    (tmp_path / "a.h").write_text("")
    observed = Observed(commands=[Command(words=[], folder=str(tmp_path), read=["a.h"])])
    places = Places(folder=tmp_path, top=tmp_path, copy=None, pinned=False, roots={}, temporary=[], views=[])
    snapshot = Snapshot(folder=tmp_path, roots={}, python=Path(sys.executable), variables={}, known={})
    assert any("a.h" in question for question in find_inputs(observed, places, snapshot, {}).compiled)


@pytest.mark.parametrize("size", [100, 2_000_000])
def test_a_program_that_conda_has_relocated_is_the_same_input_at_any_path(tmp_path, size):
    def answer(prefix, code):
        (prefix / "bin").mkdir(parents=True)
        (prefix / "bin/ccache").write_bytes(code * size + f"{prefix}/etc".encode().ljust(1000, b"\0") + b"end")
        snapshot = Snapshot(folder=None, roots={"{prefix}": str(prefix)}, python=Path(sys.executable), variables={})
        return snapshot.content("{prefix}/bin/ccache")

    assert answer(tmp_path / "a", b"1") == answer(tmp_path / "longer", b"1") != answer(tmp_path / "b", b"2")
