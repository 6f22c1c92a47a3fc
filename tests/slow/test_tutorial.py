"""docs/tutorial.md as it is written, with provision installed from its built wheel, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.cli import REPOSITORY

pytestmark = pytest.mark.slow

BLOCK = re.compile(r"(?:`([\w.]+)`:\n\n)?```(\w+)\n(.*?)```", re.S)


def install_from_wheel(folder):
    """Gives the folder of the `provision` program."""
    source = folder / "source"
    for name in ("provisioner", "templates"):
        shutil.copytree(REPOSITORY / name, source / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, source)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, source], check=True)
    shutil.rmtree(source)
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    subprocess.run([folder / "venv/bin/python", "-m", "pip", "install", "-q", *folder.glob("*.whl")], check=True)
    return folder / "venv/bin"


def test_the_tutorial(tmp_path):
    script = ["set -e"]
    for name, language, text in BLOCK.findall((REPOSITORY / "docs/tutorial.md").read_text()):
        script.append(text if language == "sh" else f"cat > {name} <<'END'\n{text}END")
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables |= {f"GIT_{role}_NAME": "test" for role in ("AUTHOR", "COMMITTER")}
    variables |= {f"GIT_{role}_EMAIL": "test@example.invalid" for role in ("AUTHOR", "COMMITTER")}
    variables["PATH"] = f"{install_from_wheel(tmp_path / 'tool')}{os.pathsep}{variables['PATH']}"
    variables["PROVISION_WHEELS"] = str(tmp_path / "store")
    try:
        done = subprocess.run(
            ["bash", "-c", "\n".join(script)], cwd=tmp_path, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert len(re.findall(r"(?m)^(twice is built; .*|\[0.0, 2.0, 4.0, 6.0\])$", done.stdout)) == 2
        clone = tmp_path / "teammate"
        assert not subprocess.check_output(["git", "status", "--porcelain"], cwd=clone)
        assert not re.search(rb"\.(so|o)\n", subprocess.check_output(["git", "ls-files"], cwd=clone))
    finally:
        for name in ("twice", "teammate"):
            shutil.rmtree(tmp_path / name, ignore_errors=True)
