"""Finding toolsets in a stand-in tree, choosing among them, and what is said when none fits."""

import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from provisioner.checks.visual_studio import chosen_toolset, msvc_findings
from provisioner.exports.kinds import vsconfig
from provisioner.findings import errors
from provisioner.portable import vcvars, visual_studio
from provisioner.portable.cmd import Effect
from provisioner.portable.plan import Problem
from provisioner.portable.visual_studio import Toolset, find_instances, find_sdks
from provisioner.rules.cuda import releases
from provisioner.rules.msvc import component_for, known_toolsets, msvc_within_limits, toolset_range
from provisioner.rules.path_lengths import path_findings
from provisioner.rules.stack import Gpu, Stack
from provisioner.rules.versions import version
from tests.support import visual_studio as vs
from tests.support.cli import linux_only
from tests.support.visual_studio import V14_16, V14_29, V14_39, V14_40, V14_44, V14_50, V14_51, put, toolset_folder


@pytest.fixture
def machine(tmp_path, monkeypatch):
    # What the machine that runs the tests really has stays out of sight.
    monkeypatch.setattr(visual_studio, "_drives", list)
    monkeypatch.setattr(visual_studio, "_registered_sdk_roots", list)
    return vs.Machine(tmp_path)


def stack(cuda, torch="2.5.1", **more):
    return Stack(platform="win-64", cuda=version(cuda), torch=version(torch), **more)


def only(findings):
    assert len(findings) == 1, findings
    return findings[0]


def test_instances_are_found_by_folder_record_and_variable(machine, tmp_path):
    machine.visual_studio(V14_29, V14_44, edition="BuildTools")
    machine.visual_studio(V14_50, year=2026, recorded=True)
    machine.visual_studio(year=2019)
    machine.visual_studio(V14_16, year=2017, at=tmp_path / "Outils é", recorded=True)
    loose = machine.visual_studio(V14_39, at=tmp_path / "loose")
    (machine.programs / "Microsoft Visual Studio" / "2022" / "Uninstalled").mkdir(parents=True)
    put(machine.data / "Microsoft" / "VisualStudio" / "Packages" / "_Instances" / "cut" / "state.json", "{")

    def seen(**more):
        found = find_instances(machine.environ | more)
        return [(each.year, [toolset.version for toolset in each.toolsets]) for each in found]

    usual = [(2026, [V14_50]), (2022, [V14_44, V14_29]), (2019, []), (2017, [V14_16])]
    assert seen() == usual
    assert seen(VSINSTALLDIR=f"{loose}{os.sep}") == [*usual, (0, [V14_39])]
    assert seen(PATH=str(toolset_folder(loose, V14_39) / "bin" / "Hostx64" / "x64")) == [*usual, (0, [V14_39])]


def test_other_drives_are_searched(machine, tmp_path, monkeypatch):
    other = vs.Machine(tmp_path / "D")
    path, root = other.visual_studio(V14_44), other.sdk()
    monkeypatch.setattr(visual_studio, "_drives", lambda: [f"{other.root}{os.sep}"])
    assert only(find_instances(machine.environ)).path == str(path)
    assert only(find_sdks(machine.environ)).root == str(root)


@pytest.mark.skipif(sys.platform != "win32", reason="needs the registry")
def test_an_sdk_is_found_by_the_registry(tmp_path, monkeypatch):
    import winreg

    machine, key = vs.Machine(tmp_path), f"provision-test-{os.getpid()}"
    root = machine.sdk(at=tmp_path / "Kits é")
    monkeypatch.setattr(visual_studio, "_SDK_KEYS", [(key, "InstallationFolder")])
    with winreg.CreateKey(winreg.HKEY_CURRENT_USER, rf"SOFTWARE\{key}") as opened:
        winreg.SetValueEx(opened, "InstallationFolder", 0, winreg.REG_SZ, f"{root}\\")
    try:
        assert (vs.SDK, str(root), (), False) in find_sdks(machine.environ)
    finally:
        winreg.DeleteKey(winreg.HKEY_CURRENT_USER, rf"SOFTWARE\{key}")


@linux_only
def test_vswhere_is_asked_for_build_tools_too_and_may_fail(machine, tmp_path):
    path = machine.visual_studio(V14_44, at=tmp_path / "odd")
    answer = json.dumps([{"installationPath": str(path), "installationVersion": "17.14.1", "displayName": "Outils"}])
    program = machine.programs_x86 / "Microsoft Visual Studio" / "Installer" / "vswhere.exe"
    put(program).write_text(f"#!/bin/sh\ncase \"$*\" in *'-products * '*) echo '{answer}' ;; esac\n")
    assert find_instances(machine.environ) == []
    program.chmod(0o755)
    assert only(find_instances(machine.environ))[:3] == (str(path), "Outils", 2022)


@pytest.mark.parametrize(
    ("cuda", "torch", "expected"),
    [
        ("11.3", "1.13", V14_29),
        ("11.8", "2.5.1", V14_39),
        ("12.3", "2.5.1", V14_39),
        ("12.4", "2.5.1", V14_44),
        ("13.0", "2.10", V14_44),
        ("13.2", "2.12", V14_51),
    ],
)
def test_the_newest_toolset_that_all_accept(machine, cuda, torch, expected):
    machine.visual_studio(V14_16, V14_29, year=2019)
    machine.visual_studio(V14_39, V14_40, V14_44)
    machine.visual_studio(V14_50, V14_51, year=2026)
    machine.sdk()
    assert chosen_toolset(stack(cuda, torch), machine.environ) == version(expected)
    assert msvc_findings(stack(cuda, torch), machine.environ) == []


def test_too_new_names_each_reason_the_installer_command_and_another_cuda(machine):
    path = machine.visual_studio(V14_40, V14_44)
    machine.sdk()
    finding = only(msvc_findings(stack("11.8"), machine.environ))
    assert (finding.cause, finding.severity) == ("msvc-too-new", "error")
    assert f"{V14_40}: MSVC 14.40 is too new for CUDA 11.8" in finding.evidence
    assert f"{V14_44}: the standard library of MSVC 14.44 refuses CUDA 11.8" in finding.evidence
    added = "--add Microsoft.VisualStudio.Component.VC.14.29.16.11.x86.x64"
    assert f'setup.exe" modify --installPath "{path}" {added} --passive --norestart' in finding.fix
    assert finding.fix.endswith("provision update --cuda 12.4")
    assert chosen_toolset(stack("11.8"), machine.environ) == ()
    checked = only(msvc_findings(stack("11.8"), machine.environ, alternatives=lambda toolset: f"for {toolset}"))
    assert checked.fix.endswith("for (14, 44)")


@pytest.mark.parametrize(
    ("toolset", "wanted"),
    [(V14_44, stack("11.8", gpus=(Gpu(capability=(3, 7)),))), (V14_16, stack("12.8", "2.12"))],
    ids=["no newer CUDA has the GPU", "torch refuses it"],
)
def test_no_cuda_is_offered_that_would_not_work(machine, toolset, wanted):
    machine.visual_studio(toolset)
    machine.sdk()
    assert "--cuda" not in only(msvc_findings(wanted, machine.environ)).fix


def test_nothing_installed(machine):
    finding = only(msvc_findings(stack("12.8"), machine.environ))
    assert finding.cause == "msvc-missing"
    assert "winget install -e --id Microsoft.VisualStudio.2022.BuildTools --override" in finding.fix
    assert '--includeRecommended --add Microsoft.VisualStudio.Component.VC.14.44.17.14.x86.x64"' in finding.fix


def test_no_cpp_tools_and_no_sdk(machine):
    machine.visual_studio()
    tools, sdk = msvc_findings(stack("12.8"), machine.environ)
    assert (tools.cause, sdk.cause) == ("msvc-missing", "windows-sdk-missing")
    assert "has no C++ tools" in tools.evidence
    assert all(part in tools.fix for part in ("VC.Tools.x86.x64", "VC.14.44", "Windows11SDK"))


@pytest.mark.parametrize("part", ["include", "bin/Hostx64", "lib/x64", "../../../Auxiliary"])
def test_a_damaged_toolset_is_repaired(machine, part):
    path = machine.visual_studio(V14_44)
    machine.sdk()
    shutil.rmtree(toolset_folder(path, V14_44) / part)
    finding = only(msvc_findings(stack("12.8"), machine.environ))
    assert (finding.cause, finding.severity) == ("msvc-missing", "error")
    assert Path(part).name in finding.evidence
    assert f'repair --installPath "{path}"' in finding.fix


def test_a_toolset_with_an_empty_header_folder_comes_last(machine):
    path = machine.visual_studio(V14_44)
    machine.sdk()
    for header in (toolset_folder(path, V14_44) / "include").iterdir():
        header.unlink()
    assert "no headers" in only(msvc_findings(stack("12.8"), machine.environ)).summary
    vs.add_toolset(path, V14_29)
    assert chosen_toolset(stack("12.8"), machine.environ) == version(V14_29)


def test_an_sdk_without_headers(machine):
    machine.visual_studio(V14_44)
    shutil.rmtree(machine.sdk() / "Include" / vs.SDK / "ucrt")
    finding = only(msvc_findings(stack("12.8"), machine.environ))
    assert (finding.cause, finding.severity) == ("windows-sdk-missing", "error")
    assert "ucrt" in finding.evidence
    machine.sdk("10.0.19041.0")
    assert msvc_findings(stack("12.8"), machine.environ) == []


def test_the_users_own_choice(machine):
    machine.visual_studio(V14_29, V14_39, V14_40)
    machine.sdk()

    def judged(choice):
        environ = machine.environ | {"PROVISION_MSVC": choice}
        found = msvc_findings(stack("11.8"), environ)
        return chosen_toolset(stack("11.8"), environ)[:2], [(each.cause, each.severity) for each in found]

    assert judged(" 14.29 ") == ((14, 29), [])
    assert judged("19.40") == ((14, 40), [("msvc-too-new", "warning")])
    assert judged("14.44") == ((), [("msvc-missing", "error")])
    assert judged("2022") == ((), [("bad-input", "error")])


@pytest.mark.skipif(sys.platform != "win32", reason="needs cmd.exe")
def test_vcvars_is_tried_before_the_download(machine):
    vs.break_vcvars(machine.visual_studio(V14_44), V14_44)
    machine.sdk()
    finding = only(msvc_findings(stack("12.8"), machine.environ))
    assert (finding.cause, "[ERROR:vcvars.bat]" in finding.evidence) == ("msvc-env-not-activated", True)


@pytest.mark.parametrize(
    ("effect", "told"),
    [
        (Effect(0, "[ERROR:VsDevCmd.bat] Fehler", {"VCTOOLSVERSION": V14_39}, []), "Fehler"),
        (Effect(255, "Die Zeile ist zu lang.", {}, []), "exit code 255, after: Die Zeile"),
        (Effect(0, "", {"VCTOOLSVERSION": V14_44, "VSCMD_ARG_TGT_ARCH": "x64"}, []), f"{V14_44}, not {V14_39}"),
        (Effect(0, "", {"VCTOOLSVERSION": V14_39, "VSCMD_ARG_TGT_ARCH": "x86"}, []), "x86, not x64"),
        (Effect(0, "", {}, []), "VCToolsVersion unset"),
    ],
)
def test_what_vcvars_did_is_checked(effect, told):
    with pytest.raises(Problem, match=told):
        vcvars.check_effect(effect, Toolset(V14_39, "folder"))


@given(st.sampled_from(releases()[2:]), st.sampled_from(["1.13", "2.5", "2.10"]), st.sampled_from(known_toolsets()))
def test_the_range_holds_only_toolsets_that_the_rules_accept_and_one_can_be_installed(cuda, torch, toolset):
    wanted = Stack(platform="win-64", cuda=cuda, torch=version(torch))
    allowed = toolset_range(wanted)
    if toolset in allowed:
        assert not errors(msvc_within_limits(replace(wanted, msvc=toolset)))
    component = component_for(allowed, 2022)
    assert component.toolset in allowed
    assert component.id in json.loads(vsconfig(wanted))["components"]


def test_paths_near_260_characters():
    def warned(project, prefix=None):
        found = path_findings(Path(prefix or project + r"\.pixi\envs\default"), Path(project))
        assert {(each.cause, each.severity) for each in found} <= {("path-too-long", "warning")}
        return len(found)

    assert warned(r"C:\Users\maria\OneDrive - Some Company\Documents\kernels") == 0
    assert warned("C:\\" + "a" * 130) == 2
    assert warned("C:\\" + "a" * 130, prefix=r"C:\envs\x") == 1
