import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet

from provisioner.port.needs import conda_limits, pip_limits, scan
from provisioner.rules.versions import dotted
from tests.support.scanning import brief, needs_of
from tests.support.trees import write_tree


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("torch==2.1.0+cu118", ["torch 2.1", "torch 2.1.0", "cuda 11.8"]),
        ("Torch == 2.4.*  # pinned", ["torch 2.4"]),
        ("torch>=2.1,<2.6", ["torch 2.1 to 2.5"]),
        ("torch (>=1.13.0, <2.0.0)", ["torch 1.13 to 1"]),
        ("torch[opt-einsum]~=2.3.0", ["torch 2.3"]),
        ("torch~=2.3", ["torch 2.3 to 2"]),
        ("torch<2.1.2,!=2.0.0", ["torch 2.1 or older", "torch 2.1.1 or older"]),
        ("torch==2.2.1 \\\n  --hash=sha256:0123", ["torch 2.2", "torch 2.2.1"]),
        ("torchvision==0.16.0+cu121", ["cuda 12.1"]),
        ("--extra-index-url https://wheels.example/whl/cu124", ["cuda 12.4"]),
        (
            "torch @ https://wheels.example/torch-2.0.1%2Bcu117-cp310-cp310-linux_x86_64.whl",
            ["torch 2.0", "torch 2.0.1", "cuda 11.7"],
        ),
        ('torch==2.4.*; sys_platform == "linux"', ["torch 2.4 on linux"]),
        ('torch==2.4.*; platform_system == "Windows"', ["torch 2.4 on windows"]),
        ('torch==2.2.*; sys_platform == "darwin"', []),
        ('torch==1.13.*; python_version < "3.8"\ntorch>=2.2; python_version >= "3.8"', ["torch 2.2 or newer"]),
        ('torch==2.2.*; extra == "old"', []),
        ("torch==2.2.*; nonsense", []),
        (
            "torch\n# torch==1.4\ntorch-scatter==2.1\ntorchmetrics==1.0\npytorch-lightning==1.9\ntorch_geometric==2.0",
            [],
        ),
    ],
)
def test_requirements(tmp_path, line, expected):
    assert needs_of(tmp_path, {"requirements.txt": line}) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_requirements_as_editors_save_them(tmp_path, encoding, ending):
    text = ending.join(["torch>=2.3", "numpy", "torchaudio==2.3.0+cu118", ""])
    needs = scan(write_tree(tmp_path, {"requirements.txt": text.encode(encoding)}))
    assert [(brief(need), need.line) for need in needs] == [("torch 2.3 or newer", 1), ("cuda 11.8", 3)]


def test_included_files_are_followed_once_and_only_inside_the_project(tmp_path):
    files = {
        "outside.txt": "torch==1.13.*",
        "p/requirements.txt": "-r requirements/base.txt\n-r ../outside.txt\n-r missing.txt",
        "p/requirements/base.txt": "-r ../requirements.txt\n--requirement=gpu.txt",
        "p/requirements/gpu.txt": "\ntorch==2.4.*",
        "p/docs/requirements.txt": "torch==1.8.*",
    }
    [need] = scan(write_tree(tmp_path, files) / "p")
    assert (need.path, need.line, brief(need)) == ("requirements/gpu.txt", 2, "torch 2.4")


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("pytorch-cuda=11.8", ["cuda 11.8"]),
        ("cudatoolkit=11.3.1=h2bc3f7f_2", ["cuda 11.3"]),
        ("cuda-version >=12.4, <13", ["cuda 12.4 to 12"]),
        ("nvidia/label/cuda-11.8.0::cuda-toolkit", ["cuda 11.8"]),
        ("pytorch::pytorch=2.1", ["torch 2.1"]),
        ("pytorch 2.5.* cuda126*", ["torch 2.5", "cuda 12.6"]),
        ("pytorch=1.12.1=py3.8_cuda11.3_cudnn8_0", ["torch 1.12", "torch 1.12.1", "cuda 11.3"]),
        ("pytorch=*=cuda*", []),
        ("Python=3.10.13", ["python 3.10"]),
        ("python 3.9.*|3.10.*", ["python 3.9 to 3.10"]),
        ("pip:\n    - torch==2.4.*", ["torch 2.4"]),
        ("python-dateutil=2.8", []),
        ("cuda-python=12.1", []),
        ("pytorch", []),
    ],
)
def test_conda_environment(tmp_path, entry, expected):
    assert needs_of(tmp_path, {"environment.yml": f"name: x\ndependencies:\n  - {entry}\n"}) == expected


def test_each_file_gives_its_own_line(tmp_path):
    files = {
        "environment.yaml": "dependencies:\n  # - python=3.7\n  - python=3.10\n",
        "pyproject.toml": '[project]\n# "torch>=2.1"\nrequires-python = ">=3.9,<3.12"\n'
        'dependencies = [\n "torch>=2.1",\n]\n'
        '[project.optional-dependencies]\nold = ["torch<2"]\n[build-system]\nrequires = ["torch<2.8"]',
        "setup.cfg": "[options]\ninstall_requires =\n  numpy\n  torch>=2.2\n",
        "setup.py": 'setup(\n python_requires=">=3.8",\n install_requires=["torch>=2.3"],'
        ' extras_require={"a": ["torch<1"]})',
    }
    assert [(need.path, need.line, brief(need)) for need in scan(write_tree(tmp_path, files))] == [
        ("environment.yaml", 3, "python 3.10"),
        ("pyproject.toml", 3, "python 3.9 to 3.11"),
        ("pyproject.toml", 5, "torch 2.1 or newer"),
        ("pyproject.toml", 10, "torch 2.7 or older"),
        ("setup.cfg", 4, "torch 2.2 or newer"),
        ("setup.py", 2, "python 3.8 or newer"),
        ("setup.py", 3, "torch 2.3 or newer"),
    ]


def test_poetry(tmp_path):
    table = '[tool.poetry.dependencies]\npython = "~3.10"\ntorch = {version = "^2.1", source = "x"}'
    assert needs_of(tmp_path, {"pyproject.toml": table}) == ["python 3.10", "torch 2.1 to 2"]


def test_markers_are_judged_with_the_projects_python(tmp_path):
    files = {
        "pyproject.toml": '[project]\nrequires-python = "<3.11"',
        "requirements.txt": 'torch==2.0.*; python_version < "3.11"\ntorch==2.4.*; python_version >= "3.11"',
    }
    assert needs_of(tmp_path, files) == ["torch 2.0", "python 3.10 or older"]


@pytest.mark.parametrize(
    ("name", "text"), [("pyproject.toml", "[project"), ("environment.yml", "a: [\0"), ("setup.cfg", "x")]
)
def test_a_broken_file_is_named_and_the_rest_is_read(tmp_path, caplog, name, text):
    assert needs_of(tmp_path, {name: text, "requirements.txt": "torch>=2"}) == ["torch 2 or newer"]
    assert name in caplog.text


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": "project = 3\n[build-system]\nrequires = [1, {a = 2}]"},
        {"pyproject.toml": "[tool.poetry.dependencies]\ntorch = [1]"},
        {"environment.yml": "- a"},
        {"environment.yml": "dependencies: [[1], {pip: 3}, {pip: [[2]]}, null]"},
        {"environment.yml": ""},
        {"requirements.txt": None},
        {"requirements.txt": "torch==" + "9" * 900 + "\ntorch==.\ntorch<0\n-r \0"},
    ],
)
def test_odd_shapes_give_no_usable_version(tmp_path, files):
    assert not any((2, 5) in need.allowed for need in scan(write_tree(tmp_path, files)))


def test_a_credential_never_reaches_a_need(tmp_path):
    lines = (
        "-i https://me:hunter2@wheels.example/whl/cu118\ntorch @ https://me:hunter2@wheels.example/torch-2.1.0-x.whl"
    )
    needs = scan(write_tree(tmp_path, {"requirements.txt": lines}))
    assert len(needs) == 3
    assert "hunter2" not in repr(needs)


releases = st.tuples(st.integers(1, 2), st.integers(0, 3), st.integers(0, 2))
clauses = st.tuples(st.sampled_from(["==", ">=", "<=", "<", ">", "~="]), releases).map(lambda c: c[0] + dotted(c[1]))


@given(st.lists(clauses, min_size=1, max_size=3).map(",".join), releases)
def test_limits_agree_with_pip(spec, release):
    allowed = all(release in span for _, span, _ in pip_limits(f"torch{spec}"))
    assert allowed == SpecifierSet(spec).contains(dotted(release))


@given(st.sampled_from(["torch", "pytorch", "python", "cuda"]), st.text("0123.=<>~^!,|* +cuda:", max_size=14))
def test_any_spec_gives_limits_on_known_subjects(name, rest):
    assert {subject for subject, _, _ in [*pip_limits(name + rest), *conda_limits(name + rest)]} <= {
        "torch",
        "cuda",
        "python",
    }
