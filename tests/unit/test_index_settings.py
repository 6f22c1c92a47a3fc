"""Reading index settings, combining them, and telling pixi their order."""

import os
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet
from packaging.tags import parse_tag
from packaging.version import Version

from provisioner.errors import BadInput
from provisioner.project.manifest import read_options, write_options
from provisioner.scan.requirements import indexes_in_files, read_requirements
from provisioner.scan.tree import Tree
from provisioner.sources.client import IndexClient
from provisioner.sources.index import File, Indexes, Source, choose_file, default_index
from provisioner.sources.logins import login_for
from provisioner.sources.settings import Setting, combine, gather, user_indexes
from tests.support.mirror import Mirror
from tests.support.packages_wheels import Wheel, publish_wheels
from tests.support.trees import write_tree

URLS = st.sampled_from([f"https://{name}.test/simple" for name in "abcde"])


def urls(sources):
    return [source.url for source in sources]


def in_files(root, files):
    return indexes_in_files(write_tree(root, files), read_requirements(Tree(root), ()).places)


@given(st.text(min_size=1), st.text(), URLS)
def test_a_login_leaves_the_url_and_serves_only_its_server(user, password, url):
    found = gather([Setting("index", url.replace("//", f"//{quote(user, '')}:{quote(password, '')}@"), "")])
    assert urls(found.main) == [url] and "@" not in repr(found)
    assert login_for(url.replace("simple", "files/a.whl"), found.logins) == (user, password)
    assert not login_for(url.replace("https", "http"), found.logins)
    assert not login_for(url.replace(".test", ".test.other"), found.logins)


@given(st.lists(st.tuples(st.lists(URLS), st.lists(URLS, max_size=1))))
def test_combining_loses_no_index(layers):
    given = [Indexes(extra=tuple(map(Source, extra)), main=tuple(map(Source, main))) for extra, main in layers]
    assert set(combine(*given).sources) == {source for layer in given for source in layer.sources}


@given(st.lists(URLS, min_size=1, unique=True), st.data())
def test_pixi_is_told_the_clients_order_whatever_the_manifest_declares(order, data):
    own = {"extra-index-urls": data.draw(st.lists(st.sampled_from(order), unique=True))}
    own |= {"index-url": data.draw(st.sampled_from(order))} if data.draw(st.booleans()) else {}
    ours = write_options(list(map(Source, order)), [], read_options([own], Path(), ""), Path())
    both = read_options([ours, own], Path(), "")
    assert len(both.main) == 1 and list(dict.fromkeys(urls((*both.extra, *both.main)))) == order


def test_a_token_in_an_indexs_path_is_not_written():
    with pytest.raises(BadInput, match="credential") as refusal:
        write_options([Source("https://a.test/t/hunter2/simple")], [], Indexes(), Path())
    assert "hunter2" not in str(refusal.value.findings)


def test_pip_is_asked_for_an_environments_own_settings(tmp_path, monkeypatch):
    own = (
        "[global]\nindex-url = https://a.test\n[install]\nindex-url = https://b.test\nextra-index-url = https://c.test"
    )
    write_tree(tmp_path, {"env/pip.conf": own, "env/pip.ini": own, "empty": "", "broken": "index-url"})
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "empty"))
    monkeypatch.setenv("UV_INDEX", "ours=https://d.test")
    monkeypatch.setenv("UV_INDEX_OURS_PASSWORD", "secret")
    found = user_indexes(prefix=tmp_path / "env")
    assert urls(found.main) == ["https://b.test"] and {"https://c.test", "https://d.test"} <= set(urls(found.extra))
    assert found.logins == {"https://d.test": ("", "secret")}
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "broken"))
    with pytest.raises(BadInput, match="pip cannot read"):
        user_indexes()


def test_what_a_repositorys_files_name(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    lines = ["-i https://me:${TOKEN}@a.test/cu121/", "-f https://pages.test/whl/torch_stable.html", "-r sub/more.txt"]
    lines += ["--extra-index-url https://b.test --no-such-option"]
    poetry = '[[tool.poetry.source]]\nname = "ours"\nurl = "https://c.test"'
    files = {"requirements.txt": "\n".join(lines), "sub/more.txt": "-f wheels", "sub/wheels": None}
    found = in_files(tmp_path, files | {"pyproject.toml": poetry})
    assert urls(found.main) == ["https://a.test/cu121"] and list(found.logins.values()) == [("me", "secret")]
    assert urls(found.extra) == [(tmp_path / "sub/wheels").as_uri(), "https://b.test", "https://c.test"]
    assert [source.needs_consent for source in found.extra] == [False, True, True]


@pytest.mark.parametrize("url", ["${UNSET_INDEX}", "https://a.test/${HOME}/simple", "ftp://a.test", "http://a.test:x"])
def test_an_index_that_cannot_be_located_stops_the_search(tmp_path, url):
    with pytest.raises(BadInput, match=r"requirements\.txt:1"):
        IndexClient(lambda: in_files(tmp_path, {"requirements.txt": f"--extra-index-url {url}"})).has("acme")


def test_an_index_with_the_public_packages_is_asked_last_also_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("PIXI_CACHE_DIR", str(tmp_path / "cache"))
    publish_wheels(tmp_path / "served/public", [Wheel("pip", "25.0"), Wheel("acme", "99.0"), Wheel("plain", "1.0")])
    publish_wheels(tmp_path / "served/own", [Wheel("acme", "1.0")])
    served = Mirror(tmp_path / "served")
    indexes = Indexes(extra=(Source(f"{served.url}public"),), main=(Source(f"{served.url}own"),))
    for offline in (False, True):
        client = IndexClient(lambda: indexes, offline=offline)
        assert [str(file.release) for name in ("acme", "plain") for file in client.files(name)] == ["1.0", "1.0"]
        assert "/public/acme/" not in served.requests and default_index() not in urls(client.order)
        served.stop()


def test_a_login_that_pixi_has_stored_is_used(tmp_path, monkeypatch):
    stored = '{"127.0.0.1": {"BasicHTTP": {"username": "me", "password": "secret"}}}'
    publish_wheels(write_tree(tmp_path, {"logins.json": stored}) / "served/own", [Wheel("acme", "1.0")])
    variables = {
        "PIXI_CACHE_DIR": tmp_path / "cache",
        "RATTLER_AUTH_FILE": tmp_path / "logins.json",
        "NETRC": os.devnull,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    served = Mirror(tmp_path / "served")
    served.login = "me:secret"
    assert IndexClient(lambda: Indexes(main=(Source(f"{served.url}own"),))).has("acme")
    served.stop()


@pytest.mark.parametrize(
    ("tag", "suits"),
    [
        *((tag, True) for tag in ("py312-none", "py38-none", "py2.py3-none", "cp312-none", "cp39-abi3", "cp312-cp312")),
        *((tag, False) for tag in ("py313-none", "py2-none", "cp311-none", "cp313-abi3", "cp312-cp312t", "pp312-none")),
    ],
)
def test_the_tags_that_python_3_12_installs(tag, suits):
    assert File(release=Version("1"), tags=parse_tag(f"{tag}-any"), url="").suits((3, 12)) == suits


@pytest.mark.parametrize(("limits", "chosen"), [("", "1.0"), ("==2.0", "2.0"), (">=3.0a1", "3.0rc1"), ("<1", "None")])
def test_yanked_files_and_prereleases_are_chosen_only_when_asked_for(limits, chosen):
    files = [File(release=Version(text), tags=frozenset(), url="", yanked=text == "2.0") for text in ("1.0", "2.0")]
    best = choose_file([*files, File(release=Version("3.0rc1"), tags=frozenset(), url="")], SpecifierSet(limits))
    assert str(best and best.release) == chosen
