"""doctor under Windows Python, with a real torch and nvcc. Visual Studio is a stand-in, and cl a batch file."""

import json

import pytest

from tests.support.visual_studio import V14_44, V14_51, put, toolset_folder
from tests.support.wine import DRIVE_C, Project, link_all, win

pytestmark = pytest.mark.wine
CL = "@echo Microsoft (R) C/C++ Optimizing Compiler Version 19.{} for {} 1>&2\n"
PATH = r"C:\windows\system32;C:\windows;C:\py;C:\py\Library\bin;C:\site\bin"


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path, layout=None)
    made.machine.sdk()
    return made


def install(project, toolset, year=2022):
    studio = project.machine.visual_studio(toolset, year=year)
    for host in ("x64", "x86"):
        folder = toolset_folder(studio, toolset) / "bin" / f"Host{host}" / host
        # PATHEXT puts the batch file first; the empty cl.exe only marks the toolset as whole.
        put(folder / "cl.bat", CL.format(toolset[3:], host))
    return studio


def vcvars(studio, architecture):
    return f'call "{win(studio)}\\VC\\Auxiliary\\Build\\vcvarsall.bat" {architecture}'


def doctor(project, *before, real_torch=False, **variables):
    """The lab's torch is CPU-only and slow to import, so most cases put a small CUDA one before it."""
    if not real_torch:
        put(project.folder / "site-packages" / "torch" / "__init__.py")
        put(project.folder / "site-packages" / "torch" / "version.py", "__version__ = '2.8.0'\ncuda = '13.0'\n")
        variables["PYTHONPATH"] = win(project.folder / "site-packages")
    usual = {"PATH": PATH, "PATHEXT": ".BAT;.EXE", "CUDA_PATH": r"C:\cuda", "TEMP": r"C:\windows\temp"}
    command = r"C:\py\python.exe -m provisioner doctor --json --timeout 200 >report.txt"
    project.cmd(*before, command, "exit /b 0", **usual | variables)
    report = json.loads((project.folder / "report.txt").read_text())
    return report, [each["cause"] for each in report["findings"] if each["severity"] == "error"]


def test_a_cpu_torch_and_no_visual_studio(project):
    report, errors = doctor(project, real_torch=True, CUDA_PATH='"C:\\cuda"')
    assert errors == ["torch-cpu-only", "cuda-home-malformed", "msvc-missing"]
    assert report["torch"]["imports"]
    assert report["findings"][1]["fix"] == r'set "CUDA_HOME=C:\cuda"'


def test_a_developer_prompt_is_healthy_once_it_has_distutils_use_sdk(project):
    prompt = vcvars(install(project, V14_44), "x64")
    report, errors = doctor(project, prompt, DISTUTILS_USE_SDK="1")
    assert errors == []
    assert report["host_compiler"]["version"] == "14.44"
    assert report["nvcc"][0]["version"].startswith("13.0")
    assert doctor(project, prompt)[1] == ["distutils-use-sdk"]


def test_a_plain_shell_and_cl_without_vcvars(project):
    folder = toolset_folder(install(project, V14_44), V14_44) / "bin" / "Hostx64" / "x64"
    assert doctor(project)[1] == ["cl-not-on-path"]
    assert doctor(project, PATH=f"{win(folder)};{PATH}", DISTUTILS_USE_SDK="1")[1] == ["msvc-env-not-activated"]


def test_the_32_bit_prompt_of_a_toolset_that_nvccs_header_refuses(project):
    _, errors = doctor(project, vcvars(install(project, V14_51, year=2026), "x86"), DISTUTILS_USE_SDK="1")
    assert errors == ["msvc-too-new", "msvc-stl-needs-newer-cuda", "msvc-x86-shell"]


def test_condas_cuda_12_keeps_cudart_where_torch_does_not_look(project):
    root = project.folder / "Library"
    for part, place in {"bin": "bin", "include": "include", "lib/x64": "lib"}.items():
        link_all(DRIVE_C / "cuda" / part, root / place)
    (root / "bin" / "nvcc.exe").unlink()
    (root / "bin" / "nvcc.exe").write_bytes((DRIVE_C / "cuda" / "bin" / "nvcc.exe").read_bytes())
    _, errors = doctor(project, vcvars(install(project, V14_44), "x64"), DISTUTILS_USE_SDK="1", CUDA_PATH=win(root))
    assert errors == ["cudart-not-linkable"]
