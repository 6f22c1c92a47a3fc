from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from provisioner.project.requirements import input_digests
from provisioner.scan.pip_file import Entry
from provisioner.scan.repository import in_build_order, read_repo, required_names
from provisioner.scan.requirements import classify
from provisioner.scan.tree import MAX_BYTES, Tree
from provisioner.sources.extension import Extension, Folder
from tests.support.trees import write_tree


def cuda(name, more=""):
    modules = f"[CUDAExtension('{name}._C')]"
    return f"from torch.utils.cpp_extension import *\nsetup(name={name!r}, ext_modules={modules}, {more})"


def read(root, files, **recorded):
    return read_repo(Tree(write_tree(root, files)), **recorded)


def brief(wanted):
    extras = f"[{','.join(wanted.extras)}]" if wanted.extras else ""
    return f"{wanted.kind}:{wanted.name}{extras}{wanted.version}" + f"@{wanted.location}" * bool(wanted.location)


def stated(root, files):
    return [brief(wanted) for wanted in read(root, files).requirements.packages]


def folders(repo):
    return [extension.source.path for extension in repo.extensions]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("OpenCV_Python >= 4.5  # for video", "pypi:opencv-python>=4.5"),
        ("imageio[ffmpeg]==2.9 \\ \n  --hash=sha256:01", "pypi:imageio[ffmpeg]==2.9"),
        ("scipy=1.5=py38_0", "conda:scipy=1.5=py38_0"),
        ("lpips=0.1=pypi_0", "pypi:lpips==0.1"),
        ("numpy=1.19", "pypi:numpy==1.19"),
        ("tqdm\xa0>=4\t# pasted", "pypi:tqdm>=4"),
        ("flash-attn==2.5 --no-build-isolation", "pypi:flash-attn==2.5"),
        ("certifi @ file:///croot/certifi_167/work", "pypi:certifi"),
        ("-e git+https://g.example/a/b.git@v1#egg=Clip", "url:clip@git+https://g.example/a/b.git@v1#egg=Clip"),
        ("b @ git+https://g.example/b ; os_name == 'nt'", "url:b@git+https://g.example/b"),
        ("https://g.example/My_Pkg-1-py3-none-any.whl", "url:my-pkg@https://g.example/My_Pkg-1-py3-none-any.whl"),
        ("-e .\\libs\\ops[dev]", "folder:[dev]@libs/ops"),
    ],
)
def test_a_line_as_people_write_it(tmp_path, line, expected):
    assert stated(tmp_path, {"requirements.txt": line, "libs/ops/setup.py": ""}) == [expected]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_files_as_editors_save_them(tmp_path, encoding, ending):
    files = {
        "Requirements.txt": "# é\n-r base.txt\n",
        "base.txt": "tqdm\n",
        "environment.yml": "dependencies:\n\t- plyfile=0.8\n\t- pip:\n\t\t- lpips\n",
        "setup.cfg": "[options]\ninstall_requires =\n  rich\n",
    }
    saved = {name: text.replace("\n", ending).encode(encoding) for name, text in files.items()}
    assert stated(tmp_path, saved) == ["conda:plyfile=0.8", "pypi:lpips", "pypi:tqdm", "pypi:rich"]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("environment.yml", "dependencies:\n- myproj=0.1=dev_0"),
        ("environment.yml", "dependencies:\n- <develop>::myproj==0.1"),
        ("environment.yml", "dependencies:\n- pip:\n  - myproj==0.1.dev3+g1a2b3c4.d20240101"),
        ("requirements.txt", "myproj=0.1=dev_0"),
        ("requirements.txt", "myproj==0+untagged.5.g1a2b3c4"),
        ("requirements.txt", "myproj @ file:///home/dev/work/myproj"),
        ("requirements.txt", "myproj @ file:///tmp/myproj-0.1-py3-none-any.whl#sha256=00"),
        ("requirements.txt", "-e file:///home/dev/myproj#egg=myproj"),
    ],
)
def test_the_authors_own_checkout_is_named_and_not_looked_for(tmp_path, file, text):
    requirements = read(tmp_path, {file: text}).requirements
    assert not requirements.packages
    assert ["myproj" in entry.text for entry in requirements.unread] == [True]


@pytest.mark.parametrize("name", ["requirements.txt", "environment.yml", "pyproject.toml", "setup.cfg", "setup.py"])
def test_a_file_past_the_size_limit_is_named(tmp_path, name):
    unread = read(tmp_path, {name: "#" * (MAX_BYTES + 1)}).requirements.unread
    assert [(entry.path, entry.text) for entry in unread] == [(name, "it is larger than 2 MB")]


def test_a_long_line_is_read_whole_or_named(tmp_path):
    lines = f"a{' ' * 3000}; os_name == 'nt'\nb --config-settings=k={'v' * 60_000}"
    requirements = read(tmp_path, {"requirements.txt": lines}).requirements
    assert [(wanted.name, wanted.marker) for wanted in requirements.packages] == [("a", 'os_name == "nt"')]
    assert [entry.place for entry in requirements.unread] == ["requirements.txt:2"]


def test_what_cannot_be_read_is_named(tmp_path):
    lines = "pip install numpy\n-r gone.txt\n-r ../up.txt\n../sibling\n--frobnicate\ntqdm\n"
    requirements = read(tmp_path, {"requirements.txt": lines, "pyproject.toml": "[project"}).requirements
    assert sorted(entry.place for entry in requirements.unread) == [
        "pyproject.toml:1",
        *(f"requirements.txt:{line}" for line in range(1, 6)),
    ]
    assert [wanted.name for wanted in requirements.packages] == ["tqdm"]


@pytest.mark.parametrize(
    "script",
    [
        "NEEDS = ['a']\nNEEDS += ['b>1']\nsetup(install_requires=NEEDS, extras_require={'x': ['c']})",
        "options = dict(install_requires=['a'] + ['b>1'])\nsetup(**options)",
        "def needs():\n  return ['a', 'b>1']\nsetuptools.setup(install_requires=needs())",
        "with open(os.path.join(here, 'requirements', 'run.txt'), 'r') as f:\n  r = f.read().split('\\n')\n"
        "setup(install_requires=r)",
        "def parse(name='requirements/dev.txt'): pass\nsetup(install_requires=parse('requirements/run.txt'))",
    ],
)
def test_what_setup_py_states_plainly(tmp_path, script):
    files = {"setup.py": script, "requirements/run.txt": "a\nb>1", "requirements/dev.txt": "c"}
    assert stated(tmp_path, files) == ["pypi:a", "pypi:b>1"]


def test_setup_py_is_not_run_and_what_it_computes_is_said(tmp_path):
    script = f"open({str(tmp_path / 'ran')!r}, 'w')\nsetup(install_requires=['a', 'b==' + version, find()])"
    requirements = read(tmp_path, {"setup.py": script}).requirements
    assert [wanted.name for wanted in requirements.packages] == ["a"]
    assert {entry.place for entry in requirements.unread} == {"setup.py:2"}
    assert not (tmp_path / "ran").exists()


def test_pyproject_with_extras_poetry_and_uv_sources(tmp_path):
    text = """[project]
name = "own"
dependencies = ["a", "b"]
optional-dependencies = { train = ["c"], dev = ["d"] }
[tool.uv.sources]
b = { git = "https://g.example/b", tag = "v1" }
[tool.poetry.dependencies]
e = "^0.3.1"
f = { version = "~1.2", extras = ["x"] }
g = { version = "1", optional = true }
"""
    assert stated(tmp_path, {"pyproject.toml": text, "requirements.txt": "-e .[train]"})[1:] == [
        *("pypi:a", "url:b@git+https://g.example/b@v1", "pypi:c", "pypi:e<0.4,>=0.3.1", "pypi:f[x]<1.3,>=1.2")
    ]


def test_comments_and_order_are_no_change(tmp_path):
    def digests(text):
        return input_digests(read(tmp_path, {"requirements.txt": text}).requirements.entries)

    assert digests("a>=1\nb\n") == digests("# mine\r\nb\r\na >= 1  # why\r\n") != digests("a>=2\nb\n")


@given(st.sampled_from(["pip", "conda"]), st.text("ab1.=<>[]; @:/#-\\'+gitfle", max_size=24))
def test_any_line_is_a_requirement_or_is_named(kind, text):
    found = classify(Tree(Path("/nowhere")), {".": [Entry("f", 1, kind, text)]})
    assert len(found.packages) + len(found.unread) == 1


def test_extensions_at_any_depth_but_no_examples_tests_or_copies(tmp_path):
    files = {
        "a/b/c/ops/setup.py": cuda("ops", "install_requires=['einops']"),
        "examples/x/setup.py": cuda("example"),
        "tests/setup.py": cuda("tested"),
        "third_party/copy/setup.py": cuda("copy", "install_requires=['never']"),
        "third_party/used/setup.py": cuda("used"),
        "z/deeper/still/again/ops/setup.py": cuda("ops"),
        "venv/pyvenv.cfg": "",
        "venv/lib/setup.py": cuda("installed"),
        "tool/setup.py": "setup(name='plain')",
        "train.py": "from used import _C\nimport ops",
    }
    repo = read(tmp_path, files)
    assert folders(repo) == ["third_party/used", "a/b/c/ops"]
    assert repo.passed_over == ["third_party/copy", "z/deeper/still/again/ops"]
    assert [wanted.name for wanted in repo.requirements.packages] == ["einops"]


def test_within_an_extension_only_submodules_and_what_is_named_count(tmp_path):
    files = {f"{folder}/setup.py": cuda(folder[-3:]) for folder in ("projects/one", "subs/two", "examples/six")}
    files |= {"setup.py": cuda("top"), ".gitmodules": "path = subs/two", "requirements.txt": "examples/six -C k=v"}
    repo = read(tmp_path, files | {"train.py": "import two"})
    assert folders(repo) == ["examples/six", ".", "subs/two"]
    assert repo.extensions[0].settings == ("k=v",)


def test_the_list_stays_as_the_user_left_it(tmp_path):
    files = {f"{name}/setup.py": cuda(name) for name in ("kept", "removed", "new")}
    kept = Extension(name="kept", source=Folder("kept"), variables={"A": "1"})
    recorded = [kept, Extension(name="gone", source=Folder("gone"))]
    repo = read(tmp_path, files, recorded=recorded, found_before=["kept", "removed", "gone"])
    assert repo.extensions == [kept, Extension(name="new", source=Folder("new"))]


def test_build_order_follows_requirements_and_imports_and_survives_a_circle(tmp_path):
    files = {
        "a/setup.py": cuda("a", "install_requires=['B_ops']"),
        "b/setup.py": "import c\n" + cuda("b-ops"),
        "c/setup.py": cuda("c"),
        "d/setup.py": cuda("d", "install_requires=['e']"),
        "e/setup.py": cuda("e", "install_requires=['d']"),
    }
    extensions = read(tmp_path, files).extensions
    needs = {at: required_names(Tree(tmp_path), extension.source.path) for at, extension in enumerate(extensions)}
    assert [extension.name for extension in in_build_order(extensions, needs)] == ["c", "b-ops", "a", "d", "e"]


def test_a_pyproject_that_is_the_manifest_is_pixis_to_read(tmp_path):
    files = {"pyproject.toml": '[project]\ndependencies = ["a"]', "requirements.txt": "b"}
    assert [wanted.name for wanted in read(tmp_path, files, manifest="pyproject.toml").requirements.packages] == ["b"]
