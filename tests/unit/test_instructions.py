"""What a repository says outside its usual requirement files."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from provisioner.requirements.undeclared import Undeclared
from provisioner.rules.known_packages import known_packages
from provisioner.scan.declarations import read_declarations
from provisioner.scan.instructions import read_instructions
from provisioner.scan.repository import read_repo
from provisioner.scan.shell import Shell, from_batch, from_dockerfile
from provisioner.scan.tree import Tree
from tests.support.trees import write_tree

EXTENSION = "from torch.utils.cpp_extension import *\nsetup(name={0!r}, ext_modules=[CUDAExtension({0!r}, ['a.cu'])])"


def read(root, files):
    tree = Tree(write_tree(root, files))
    return Undeclared(tree=tree, repo=read_repo(tree, declarations=read_declarations(tree)), known=known_packages())


def required(root, files):
    return [each.location or each.name + each.version for each in read(root, files).repo.requirements.packages]


def added(root, files):
    found = read(root, files)
    return [repair.target for repair in found.repairs(found.entry_points().main)]


def readme(commands, heading="Installation"):
    return {"README.md": f"# Demo\n\n## {heading}\n\n```bash\n{commands}\n```\n"}


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        ("pip install tqdm easydict==1.9", ["tqdm", "easydict==1.9"]),
        ("$ python -m pip install -U 'timm>=0.6' \\\n   einops  # for layers", ["timm>=0.6", "einops"]),
        ("uv pip install kornia<0.7", ["kornia<0.7"]),
        ("pip install openmim && mim install mmengine", ["mmengine"]),
        ("V=1.9\npip3 install easydict==$V other==$UNSET", ["easydict==1.9"]),
        ("mamba install -y -c conda-forge scipy=1.11 pytorch cudatoolkit=11.3", ["scipy=1.11"]),
        ("pip install torch torchvision --index-url https://example.test/whl/cu118", []),
        ("pip install inhouse -i https://wheels.example.test/simple", []),
        (
            "git clone https://example.test/a/ops.git\ncd ops\ngit checkout v2\npython setup.py install",
            ["git+https://example.test/a/ops.git@v2"],
        ),
        ("pip install <your package>\npip install tqdm", ["tqdm"]),
    ],
)
def test_commands_in_a_readme(tmp_path, commands, expected):
    assert required(tmp_path, readme(commands)) == expected


@pytest.mark.parametrize("save", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_each_entry_has_its_file_and_line(tmp_path, save):
    files = readme("sh setup.sh") | {"setup.sh": "#!/bin/sh\npip install tqdm \\\n  easydict\n"}
    packages = read(tmp_path, {name: save(text) for name, text in files.items()}).repo.requirements.packages
    assert [(each.name, each.place) for each in packages] == [("tqdm", "setup.sh:2"), ("easydict", "setup.sh:3")]


@pytest.mark.parametrize(
    "files",
    [
        {"Dockerfile": "FROM base\nARG V=4.66\nRUN apt-get update && \\\n  pip install tqdm==${V}\nCMD pip install no"},
        {"install.bat": '@echo off\nset "V=4.66"\nrem pip install no\ncall pip install ^\n tqdm==%V%'},
        {"Dockerfile": "COPY d/e/base.txt /tmp/r.txt\nRUN pip install -r /tmp/r.txt", "d/e/base.txt": "tqdm==4.66"},
        {"Dockerfile": 'ENV SOME="torch tqdm==4.66"\nRUN pip install $SOME'},
        {"Dockerfile": 'RUN ["pip", "install", "tqdm==4.66"]'},
        {"Dockerfile": "RUN <<EOF\nset -e\npip install \\\n tqdm==4.66\nEOF\n"},
        {"docs/INSTALL.md": "Run `pip install tqdm==4.66`. Do not run `pip install opencv-python`, it breaks Qt."},
        {"code/my_requirements.txt": "tqdm==4.66", "code/dev-requirements.txt": "no"},
    ],
)
def test_other_places(tmp_path, files):
    assert required(tmp_path, files) == ["tqdm==4.66"]


def test_the_environment_file_that_provision_writes_is_no_declaration(tmp_path):
    write_tree(tmp_path, {"Dockerfile": "RUN pip install tqdm", "environment.yml": "dependencies: [python]"})
    assert [each.text for each in read_declarations(Tree(tmp_path, ["environment.yml"])).firm] == ["tqdm"]


def test_a_requirements_file_that_is_not_there_is_named(tmp_path):
    [entry] = read(tmp_path, readme("pip install -r requirments.txt")).repo.requirements.unread
    assert (entry.place, entry.text) == ("README.md:6", "there is no requirments.txt")


def test_a_script_is_followed_with_the_options_that_the_readme_gives(tmp_path):
    script = """A=false; B=false
while true; do case "$1" in --basic) A=true;; --demo) B=true;; esac; done
if [ "$A" = true ]; then pip install tqdm; fi
if [ "$B" = true ]; then pip install gradio; fi
if [ "$PLATFORM" = hip ]; then pip install amd; fi"""
    assert required(tmp_path, readme(". ./setup.sh --basic") | {"setup.sh": script}) == ["tqdm"]


def test_a_requirements_file_outranks_prose_and_alternatives_do_not_conflict(tmp_path):
    files = readme("pip install tqdm==1\npip install timm==0.4  # CUDA 10\npip install timm==0.6  # CUDA 11")
    assert required(tmp_path, files | {"requirements.txt": "tqdm==2"}) == ["tqdm==2", "timm"]


def test_a_file_that_nothing_includes_still_outranks_prose(tmp_path):
    files = {"requirements.txt": "tqdm", "requirements/mm.txt": "mmcv>=2,<2.2\nunasked"}
    assert required(tmp_path, files | readme("mim install 'mmcv>=2'")) == ["tqdm", "mmcv<2.2,>=2"]


def test_an_optional_section_counts_only_where_a_main_script_needs_it(tmp_path):
    files = readme("pip install gradio einops==0.4", "Optional: the demo") | {"train.py": "import torch, einops"}
    assert (required(tmp_path, files), added(tmp_path, files)) == ([], ["einops==0.4"])


def test_a_plain_list_counts_where_imports_confirm_it(tmp_path):
    files = {"README.md": "## Requirements\n- Linux\n- patience\n- my_lib 1.2\n", "train.py": "import torch, my_lib"}
    assert added(tmp_path, files) == ["my_lib"]


def test_without_any_declaration_only_known_imports_are_added(tmp_path):
    found = read(tmp_path, {"train.py": "import torch, os, lib.net", "lib/net.py": "import cv2, yaml, mystery"})
    assert sorted(each.target for each in found.repairs(["train.py"])) == ["opencv-python", "pyyaml"]
    assert [each.module for each in found.unprovided(["train.py"], ["opencv-python", "pyyaml"])] == ["mystery"]


def test_side_scripts_are_listed_with_their_needs(tmp_path):
    guard = "\nif __name__ == '__main__': pass"
    files = {"tools/train.py": f"import torch{guard}", "predict.py": f"import torch, cog{guard}"}
    points = read(tmp_path, files).entry_points()
    assert (points.main, [each.module for each in points.side["predict.py"]]) == (["tools/train.py"], ["cog"])


def test_an_extension_gets_its_variables_and_settings(tmp_path):
    files = readme("cd ops\nUSE_X=1 CUDA_HOME=/usr pip install . -C k=v") | {"ops/setup.py": EXTENSION.format("ops")}
    [extension] = read(tmp_path, files).repo.extensions
    assert (extension.source.path, extension.variables, extension.settings) == ("ops", {"USE_X": "1"}, ("k=v",))


@pytest.mark.parametrize(
    ("test", "variables"),
    [
        ('os.getenv("WITH_OPS") == "1"', {"WITH_OPS": "1"}),
        ('os.environ.get("OPS", "no").lower() in ("true", "on")', {"OPS": "TRUE"}),
        ('os.getenv("WITH_OPS", "1") == "1"', {}),
        ('not os.getenv("NO_OPS")', {}),
    ],
)
def test_the_variable_without_which_nothing_compiles_is_recorded(tmp_path, test, variables):
    script = f"from torch.utils.cpp_extension import *\nif {test}:\n  m = [CUDAExtension('a', ['a.cu'])]\nsetup()"
    [extension] = read(tmp_path, {"setup.py": script}).repo.extensions
    assert extension.variables == variables


def test_an_extension_that_nothing_uses_is_passed_over(tmp_path):
    files = {f"{name}/setup.py": EXTENSION.format(name) for name in ("used", "idle")} | {"train.py": "import used"}
    repo = read(tmp_path, files).repo
    assert ([each.name for each in repo.extensions], repo.passed_over) == (["used"], ["idle"])


def test_an_empty_included_file_is_not_called_unread(tmp_path):
    files = {"requirements.txt": "-r requirements/build.txt", "requirements/build.txt": ""}
    assert read(tmp_path, files).repo.other_files == []


@given(st.lists(st.text("ab1 $;&|'\"<>*#=-", min_size=1, max_size=8), min_size=1, max_size=5))
def test_quoted_words_are_read_as_a_shell_would(words):
    [command] = Shell().commands(shlex.join(["pip", *words]))
    assert list(command.words) == ["pip", *words]


@given(
    st.lists(
        st.sampled_from(["RUN ", "if ", "then", "fi", "case ", "(", ")", "\\", "^", "\n", "a=", "$", "||", '"', "#"])
    )
)
def test_any_text_keeps_its_lines_and_can_be_read(parts):
    text = "".join(parts)
    for script in (text, from_batch(text), from_dockerfile(text)):
        assert script.count("\n") <= text.count("\n")
        assert all(1 <= line <= text.count("\n") + 1 for each in Shell().commands(script) for line in each.lines)


@pytest.mark.parametrize(("folder", "package"), [("copy", "realesrgan"), ("Real-ESRGAN-master", "other")])
def test_a_clone_of_the_repository_itself_is_the_checkout_under_any_name(tmp_path, folder, package):
    steps = "git clone https://example.test/a/Real-ESRGAN.git\ncd Real-ESRGAN\npython setup.py develop"
    files = {"README.md": f"# Install\n```\n{steps}\n```", "setup.py": f"setup(name={package!r})"}
    found = read_instructions(Tree(write_tree(tmp_path / folder, files)))
    assert [entry.text for entry in found.everything] == ["./."]
