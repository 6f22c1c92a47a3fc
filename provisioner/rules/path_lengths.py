"""Paths that are too long on Windows. cl.exe, nvcc and ninja stop at 260 characters, even with long paths turned on."""

from pathlib import PurePath, PureWindowsPath

from provisioner.findings import Finding

MAX_PATH = 260
# Among the longest paths that a build reads, as torch 2.9 installs it.
_LONGEST_HEADER = (
    r"\Lib\site-packages\torch\include\ATen\ops"
    r"\_scaled_dot_product_fused_attention_overrideable_backward_compositeexplicitautograd_dispatch.h"
)
_OBJECT = r"\build\temp.win-amd64-cpython-312\Release"
_TYPICAL_SOURCE = r"\csrc\operators\cuda\kernel_name.obj"
# What pip puts between TEMP and a project's files; torch's JIT cache adds less.
_UNPACKED = 80


def path_findings(prefix: PurePath, project: PurePath) -> list[Finding]:
    return [*_environment_findings(str(prefix)), *project_findings(str(project))]


def project_findings(project: str) -> list[Finding]:
    # setuptools puts an object under build\, at the whole path of its source where that is absolute.
    built = len(f"{project}{_OBJECT}{project[2:]}{_TYPICAL_SOURCE}")
    return _too_long(
        built,
        summary=f"a build in this folder may make paths of more than {MAX_PATH} characters",
        evidence=f"an object file's path can hold {project} twice, which makes about {built}",
        fix=rf"move the project to a short path, such as C:\src\{PureWindowsPath(project).name[:20]}",
    )


def scratch_findings(variable: str, folder: str) -> list[Finding]:
    """Check a folder in which builds make their own. `variable` is the one that moves it."""
    built = len(f"{folder}{_OBJECT}{_TYPICAL_SOURCE}") + _UNPACKED
    return _too_long(
        built,
        summary=f"builds under {variable} may make paths of more than {MAX_PATH} characters",
        evidence=f"an object file's path under {folder} has about {built}",
        fix=rf"set {variable} to a short folder, such as C:\b",
    )


def _environment_findings(prefix: str) -> list[Finding]:
    header = len(f"{prefix}{_LONGEST_HEADER}")
    return _too_long(
        header,
        summary=f"paths in the environment will pass {MAX_PATH} characters",
        evidence=f"under {prefix}, one of torch's headers has {header}",
        fix=f"move the project to a path at least {header - MAX_PATH + 1} characters shorter, or run:\n"
        r"pixi config set --global detached-environments C:\envs",
    )


def _too_long(length: int, *, summary: str, evidence: str, fix: str) -> list[Finding]:
    finding = Finding(cause="path-too-long", severity="warning", summary=summary, evidence=evidence, fix=fix)
    return [finding] if length >= MAX_PATH else []
