"""activate.bat in Wine's cmd.exe and activate.ps1 in PowerShell 7 for Windows, against stand-in Visual Studio trees."""

import json
import shutil

import pytest

from provisioner.portable.batch import SCRIPT, batch_files
from provisioner.portable.cmd import LINE_LIMIT, PATH_LIMIT
from provisioner.project.generated import activation_files
from tests.support import visual_studio as vs
from tests.support.visual_studio import V14_29, V14_39, V14_40, V14_44, put, toolset_folder, vcvars_calls
from tests.support.wine import CUDA_11_8, LAYOUTS, Project, make_environment, make_toolkit, win

pytestmark = pytest.mark.wine

ACTIVATE = r"call .provision\activate.bat"
SYSTEM = r"C:\windows\system32;C:\windows"


def with_visual_studio(project):
    project.instance = project.machine.visual_studio(V14_29, V14_39, V14_44, edition="BuildTools")
    project.machine.sdk()
    return project


@pytest.fixture
def project(tmp_path):
    return with_visual_studio(Project(tmp_path))


def cl_folder(instance, version=V14_39):
    return win(toolset_folder(instance, version) / "bin" / "Hostx64" / "x64")


def folders(state, name):
    return state[name].lower().split(";")


def assert_ready(state, project, version=V14_39):
    assert "PROVISION_PROBLEM" not in state
    assert (state["VCTOOLSVERSION"], state["VSCMD_ARG_TGT_ARCH"], state["DISTUTILS_USE_SDK"]) == (version, "x64", "1")
    assert state["PATH"].split(";")[0] == cl_folder(project.instance, version)
    assert state["INCLUDE"].split(";")[0] == win(toolset_folder(project.instance, version) / "include")
    assert any(each.endswith(r"\ucrt\x64") for each in folders(state, "LIB"))
    assert state["CONDA_PREFIX"] == win(project.prefix)
    assert win(project.prefix) in state["PATH"].split(";")


def test_cmd_activates_twice_alike_and_undoes(project):
    ran = project.cmd(
        "dump before",
        ACTIVATE,
        "dump once",
        ACTIVATE,
        "dump twice",
        "where cl >cl.txt",
        "where nvcc >nvcc.txt",
        "nvcc --version >version.txt",
        f"{ACTIVATE} --undo",
        "dump after",
        CUDA_PATH=r"C:\old",
    )
    assert ran.output == ""
    assert_ready(ran["once"], project)
    assert ran["twice"] == ran["once"]
    assert ran["after"] == ran["before"]
    assert (project.folder / "cl.txt").read_text().splitlines() == [cl_folder(project.instance) + r"\cl.exe"]
    assert (project.folder / "nvcc.txt").read_text().splitlines() == [win(project.prefix / "bin" / "nvcc.exe")]
    assert "release 13.0" in (project.folder / "version.txt").read_text()
    assert vcvars_calls(project.instance) == [f"x64 -vcvars_ver={V14_39}"]
    assert ran["once"]["NVCC_APPEND_FLAGS"] == "-DWIN32_LEAN_AND_MEAN"
    assert ran["once"]["CL"] == "/DWIN32_LEAN_AND_MEAN"
    assert ran["once"]["TORCH_CUDA_ARCH_LIST"] == "8.6"
    assert "CMake" not in ran["once"]["PATH"]
    assert not list(project.temp.iterdir())


def test_powershell_gives_what_cmd_gives(tmp_path):
    project = with_visual_studio(Project(tmp_path, name="José 张三 [1] (x86) $a"))
    ran = project.powershell(
        "dump before",
        r". .\.provision\activate.ps1",
        "dump once",
        r"& .\.provision\activate.ps1",
        "dump twice",
        "(Get-Command cl, nvcc).Source | Set-Content -LiteralPath found.txt",
        r". .\.provision\activate.ps1 -Undo",
        "dump after",
    )
    assert "provision:" not in ran.output
    assert_ready(ran["once"], project)
    assert ran["twice"] == ran["once"]
    assert ran["after"] == ran["before"]
    found = (project.folder / "found.txt").read_text().splitlines()
    assert found == [cl_folder(project.instance) + r"\cl.exe", win(project.prefix / "bin" / "nvcc.exe")]
    in_cmd = project.cmd(ACTIVATE, "dump once")["once"]
    changed = {name for name, value in ran["once"].items() if ran["before"].get(name) != value}
    for name in changed - {"PATH", "_PROVISION_UNDO"}:
        assert in_cmd[name] == ran["once"][name]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_toolkit_layout(tmp_path, layout):
    installed = layout == "installer"
    plan = CUDA_11_8._replace(cuda="13.0", toolkit="system" if installed else "environment")
    project = with_visual_studio(Project(tmp_path, plan, layout=None))
    base = project.machine.programs / "NVIDIA GPU Computing Toolkit" / "CUDA" / "v13.0" if installed else project.prefix
    make_toolkit(base, layout)
    root, lib, thrust = LAYOUTS[layout]
    inherited = {"CUDA_PATH": r"C:\old", "CUDA_HOME": r"C:\old", "CUDA_PATH_V13_0": win(base)}
    ran = project.cmd(ACTIVATE, "dump state", "where nvcc", **inherited)
    state, root = ran["state"], base / root
    assert_ready(state, project)
    assert state["CUDA_HOME"] == state["CUDA_PATH"] == win(root)
    assert ran.output.splitlines() == [win(root / "bin" / "nvcc.exe")]
    assert state["CUDNN_HOME"] == win(project.prefix / "Library")
    for name, folder in [("LIB", root / lib), ("INCLUDE", root / thrust), ("LIB", project.prefix / "Library" / "lib")]:
        assert win(folder).lower() in folders(state, name)


@pytest.mark.parametrize("prompt", ["x64", "x86"])
def test_inside_another_developer_prompt(project, prompt):
    other = project.machine.visual_studio(vs.V14_50, year=2026)
    script = win(other / "VC" / "Auxiliary" / "Build" / "vcvarsall.bat")
    ran = project.cmd(
        f'call "{script}" {prompt} >nul',
        "dump before",
        ACTIVATE,
        "dump state",
        r'set "PATH=%PATH%;C:\later"',
        f"{ACTIVATE} --undo",
        "dump after",
        INCLUDE=r"C:\mine",
    )
    assert ran.output == ""
    assert ran["before"]["VCTOOLSVERSION"] == vs.V14_50
    assert_ready(ran["state"], project)
    assert [name for name, value in ran["state"].items() if win(other) in value] == ["_PROVISION_SET_ASIDE"]
    assert not any(each.endswith("x86") for each in folders(ran["state"], "LIB"))
    assert folders(ran["state"], "INCLUDE")[-1] == r"c:\mine"
    assert ran["after"]["VCTOOLSVERSION"] == vs.V14_50
    assert ran["after"]["PATH"].split(";")[0] == ran["before"]["PATH"].split(";")[0]


@pytest.mark.parametrize("real", [False, True], ids=["stale folders", "real folders"])
def test_near_limit_path(project, tmp_path, real):
    filler = []
    while len(";".join([*map(win, filler), SYSTEM])) < LINE_LIMIT - 200:
        filler.append(tmp_path / f"tool-{len(filler)}")
    for folder in filler if real else filler[-1:]:
        folder.mkdir()
    path = ";".join([*map(win, filler), SYSTEM])
    ran = project.cmd(ACTIVATE, "dump once", ACTIVATE, "dump twice", f"{ACTIVATE} --undo", "dump after", PATH=path)
    assert_ready(ran["once"], project)
    assert ran["twice"] == ran["once"]
    assert len(ran["once"]["PATH"]) <= PATH_LIMIT
    assert ran["once"]["PATH"].endswith(SYSTEM)
    assert (win(filler[-1]) in ran["once"]["PATH"].split(";")) != real
    assert ("PATH would pass" in ran.output) if real else ran.output == ""
    assert max(map(len, batch_files(ran["once"])[SCRIPT].splitlines())) <= LINE_LIMIT
    assert "too long" not in batch_files(ran["once"])[SCRIPT]
    assert ran["after"]["PATH"] == path


@pytest.mark.parametrize("name", ["OneDrive - Some Company (x86)", "José Müller 张三 Иван", "R&D a^b!"])
def test_awkward_folder_names(tmp_path, name):
    project = with_visual_studio(Project(tmp_path / name, name=name))
    ran = project.cmd("dump before", ACTIVATE, "dump state", f"{ACTIVATE} --undo", "dump after")
    assert ran.output == ""
    assert_ready(ran["state"], project)
    assert ran["after"] == ran["before"]


@pytest.mark.parametrize("options", [(), ("/v:on",)], ids=["plain", "delayed expansion"])
def test_values_stay_text(project, options):
    values = {
        "A": '-I"C:\\Program Files (x86)\\R&D" -DX="a|b" & echo owned',
        "B": "%PATH% !PATH! ^ ^! 100% <a> (b)",
        "C": 'one " quote & echo owned',
        "D": "é;张三\\Ωmega 😀 " + "Ж" * 300,
    }
    for name, text in batch_files(values).items():
        (project.temp / name).write_bytes(text.encode("ascii"))
    ran = project.cmd("dump before", rf"call temp\{SCRIPT}", "dump state", options=options)
    assert ran.output == ""
    assert ran["state"] == ran["before"] | values


def test_no_fitting_toolset_says_so_and_claims_nothing(tmp_path):
    project = Project(tmp_path)
    instance = project.machine.visual_studio(V14_40, V14_44)
    project.machine.sdk()
    ran = project.cmd(ACTIVATE, "dump state")
    assert ran.output.startswith(f"provision: no MSVC toolset from 14.20 to 14.39 is installed (found: {V14_44}, ")
    assert not {"DISTUTILS_USE_SDK", "VCTOOLSVERSION"} & ran["state"].keys()
    assert "allow-unsupported" not in json.dumps(ran["state"])
    assert ran["state"]["CUDA_HOME"] == win(project.prefix)
    assert vcvars_calls(instance) == []
    project.instance = instance
    assert_ready(project.cmd(ACTIVATE, "dump state", PROVISION_MSVC="19.40")["state"], project, V14_40)


def test_vcvars_that_fails_with_exit_code_0(project):
    vs.break_vcvars(project.instance, V14_39)
    assert_ready(project.cmd(ACTIVATE, "dump state")["state"], project, V14_29)
    vs.break_vcvars(project.instance, V14_29)
    (project.prefix / "provision" / "msvc.json").unlink()
    ran = project.cmd(ACTIVATE, "dump state", DISTUTILS_USE_SDK="1")
    assert "[ERROR:vcvars.bat]" in ran["state"]["PROVISION_PROBLEM"]
    assert "DISTUTILS_USE_SDK" not in ran["state"]


def test_localized_output_and_a_half_removed_sdk(project):
    script = project.instance / "VC" / "Auxiliary" / "Build" / "vcvarsall.bat"
    script.write_bytes("@echo 开发人员命令提示\r\n".encode("gbk") + script.read_bytes())
    put(project.machine.sdk() / "Include" / "10.0.99999.0" / "ucrt" / "corecrt.h")
    ran = project.cmd(ACTIVATE, "dump state")
    assert ran.output == ""
    assert_ready(ran["state"], project)
    assert ran["state"]["UCRTVERSION"] == vs.SDK


def test_an_update_ends_the_cache_and_the_editors_hook(project):
    project.cmd(ACTIVATE)
    assert_ready(project.python("dump.py", "state")["state"], project)
    old = toolset_folder(project.instance, V14_39)
    old.rename(old.with_name("14.39.40000"))
    stale = project.python("dump.py", "state")["state"]
    assert "Visual Studio has changed" in stale["PROVISION_PROBLEM"]
    assert not any(V14_39 in value for value in stale.values())
    assert "DISTUTILS_USE_SDK" not in stale
    assert stale["CUDA_HOME"] == win(project.prefix)
    assert_ready(project.cmd(ACTIVATE, "dump state")["state"], project, "14.39.40000")
    assert_ready(project.python("dump.py", "state")["state"], project, "14.39.40000")
    assert len(vcvars_calls(project.instance)) == 2


def test_as_pixi_runs_it_nothing_harmful_depends_on_removal(tmp_path):
    project = with_visual_studio(Project(tmp_path, CUDA_11_8._replace(nvcc_flags=()), prefix=tmp_path / "detached"))
    harmful = dict.fromkeys(("CUDA_INC_PATH", "CUB_HOME", "CUDNN_ROOT", "CUDNN_LIBRARY", "NVCC_CCBIN"), r"C:\old")
    harmful |= dict.fromkeys(("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"), r"-ccbin C:\old")
    pixi = {"PIXI_PROJECT_ROOT": win(project.folder), "CONDA_PREFIX": win(project.prefix)}
    ran = project.cmd(ACTIVATE, "dump state", PATH=f"{win(project.prefix)};{SYSTEM}", **pixi, **harmful)
    assert_ready(ran["state"], project)
    assert not any(r"C:\old" in value for value in (harmful | ran["state"]).values())


def test_each_of_several_stacks_is_activated_by_name_by_its_feature_or_as_installed_last(project, tmp_path):
    named = {"cluster": {"win-64": CUDA_11_8._replace(architectures=["7.0"])}}
    for path, text in activation_files({"win-64": CUDA_11_8}, named).items():
        put(project.folder / path, text)
    cluster, own = project.prefix.with_name("cluster"), project.prefix.with_name("mine")
    for prefix in (cluster, own):
        make_environment(prefix, "nvidia")

    def chosen(run, line, **variables):
        state = run(line, "dump state", **variables)["state"]
        assert "_PROVISION_FEATURE" not in state and "PROVISION_PROBLEM" not in state
        return state["CONDA_PREFIX"], state["TORCH_CUDA_ARCH_LIST"]

    put(project.folder / ".pixi/provision/stack.txt", "cluster\n")
    for way in ((project.cmd, ACTIVATE), (project.powershell, r". .\.provision\activate.ps1")):
        assert chosen(*way) == (win(cluster), "7.0")
        assert chosen(*way, PROVISION_STACK="default") == (win(project.prefix), "8.6")
    put(own / "conda-meta/pixi", "")
    pixi = {"PIXI_PROJECT_ROOT": win(project.folder), "CONDA_PREFIX": win(own)}
    assert chosen(project.cmd, r"call .provision\stacks\cluster\activate.bat", **pixi) == (win(own), "7.0")


def test_detached_environment_and_its_packages_scripts(tmp_path):
    project = with_visual_studio(Project(tmp_path, prefix=tmp_path / "else where"))
    put(project.folder / ".pixi" / "provision" / "prefix.txt", f"{win(project.prefix)}\n")
    hooks = project.prefix / "etc" / "conda" / "activate.d"
    put(hooks / "a.bat", 'echo noise\nset "FIRST=%CONDA_PREFIX%"\nset "TORCH_CUDA_ARCH_LIST=5.0"\nexit /b 1\n')
    put(hooks / "b.bat", 'set "SECOND=2"\n')
    put(hooks / "vs2019_compiler_vars.bat", 'set "VS_YEAR=2019"\n')
    in_cmd = project.cmd(ACTIVATE, "dump state")
    assert in_cmd.output == ""
    for state in (in_cmd["state"], project.powershell(r". .\.provision\activate.ps1", "dump state")["state"]):
        assert_ready(state, project)
        assert (state["FIRST"], state["SECOND"], state["TORCH_CUDA_ARCH_LIST"]) == (win(project.prefix), "2", "8.6")
        assert "VS_YEAR" not in state


def test_the_copy_in_a_conda_environment(tmp_path):
    project = with_visual_studio(Project(tmp_path, prefix=tmp_path / "envs" / "mine"))
    shutil.move(project.folder / ".provision", project.prefix / "provision" / "activation")
    script = r'call "%CONDA_PREFIX%\provision\activation\activate.bat"'
    conda = {"CONDA_PREFIX": win(project.prefix), "PATH": f"{win(project.prefix)};{SYSTEM}"}
    ran = project.cmd("dump before", script, "dump state", f"{script} --undo", "dump after", **conda)
    assert_ready(ran["state"], project)
    assert ran["after"] == ran["before"]


def test_an_environment_that_is_not_installed(project):
    shutil.rmtree(project.folder / ".pixi")
    ran = project.cmd("dump before", ACTIVATE, "dump after")
    assert ran.output.strip() == "provision: the environment is not installed; run: provision install"
    assert ran["after"] == ran["before"]


def test_cmake_finds_nvtx_for_an_old_torch_and_python_writes_utf_8(tmp_path):
    project = Project(tmp_path, CUDA_11_8._replace(torch="2.4.1"), layout="conda-forge 12")
    project.machine.visual_studio(V14_39)
    project.machine.sdk()
    vs.put(project.prefix / "Library" / "lib" / "nvToolsExt64_1.lib", "nvtx")
    state = project.cmd(ACTIVATE, "dump state")["state"]
    assert state["NVTOOLSEXT_PATH"] == win(project.prefix / "provision" / "nvtx")
    assert (project.prefix / "provision/nvtx/lib/x64/nvToolsExt64_1.lib").read_text() == "nvtx"
    assert state["PYTHONUTF8"] == state["TORCH_DONT_CHECK_COMPILER_ABI"] == "1"
