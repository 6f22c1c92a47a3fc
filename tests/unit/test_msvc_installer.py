"""The question, the exit codes and the second search. tests/wine/test_msvc_installer.py starts real programs."""

import json
import os
import shutil

import pytest

from provisioner import process
from provisioner.checks.visual_studio import needed_installation
from provisioner.errors import MachineLacks, ProvisionError
from provisioner.portable import visual_studio
from provisioner.rules.stack import Stack
from provisioner.workflows import msvc
from provisioner.workflows.context import Context
from tests.support.visual_studio import V14_29, V14_44, Machine, put, toolset_folder

STACK = Stack(platform="win-64", cuda=(12, 8), torch=(2, 8))


class User:
    def __init__(self, agrees):
        self.agrees, self.questions, self.warnings = agrees, [], []

    def confirm(self, question):
        self.questions.append(question)
        return self.agrees

    def warn(self, found):
        self.warnings += found


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(visual_studio, "_drives", list)
    monkeypatch.setattr(visual_studio, "_registered_sdk_roots", list)
    made = Machine(tmp_path)
    for name in ("winget", "winget.exe"):
        put(tmp_path / "tools" / name).chmod(0o755)
    monkeypatch.setattr(
        os, "environ", made.environ | {"PATH": f"{tmp_path / 'tools'}{os.pathsep}{made.environ['PATH']}"}
    )
    return made


@pytest.fixture
def installer(machine, monkeypatch):
    def stand_in(code=0, installs=True):
        def run(installation, command):
            commands.append(command)
            if installs:
                machine.visual_studio(V14_44, edition="BuildTools")
                machine.sdk()
            return process.Result(code=code, output="")

        commands = []
        monkeypatch.setattr(msvc, "run_installer", run)
        return commands

    return stand_in


def test_one_question_names_the_licence_and_the_size_and_a_second_run_asks_none(installer):
    commands, user = installer(), User(agrees=True)
    for _ in range(2):
        msvc.ensure_msvc(STACK, Context(reporter=user, install_msvc=False))
    (question,), (command,) = user.questions, commands
    assert all(words in question for words in ("Microsoft's licence", "7 GB", "MSVC 14.44"))
    assert "--norestart" in command[command.index("--override") + 1].split()
    assert user.warnings == []


@pytest.mark.parametrize("options", [{"install_msvc": False}, {"install_msvc": True, "offline": True}])
def test_nothing_is_run_without_consent_or_a_network(installer, options):
    commands = installer()
    with pytest.raises(MachineLacks) as raised:
        msvc.ensure_msvc(STACK, Context(reporter=User(agrees=False), **options))
    assert commands == []
    assert all(words in raised.value.findings[0].fix for words in ("--install-msvc", "winget install", "--norestart"))


def test_without_winget_nobody_is_asked_and_the_bootstrapper_is_named(installer, machine):
    shutil.rmtree(machine.root / "tools")
    user = User(agrees=True)
    with pytest.raises(MachineLacks) as raised:
        msvc.ensure_msvc(STACK, Context(reporter=user, install_msvc=False))
    assert user.questions == []
    assert "vs_BuildTools.exe" in raised.value.findings[0].fix


@pytest.mark.parametrize(
    ("codes", "words", "exit_code"),
    [
        ([0], "reported success, but this machine still cannot compile", 4),
        ([3010], "asks for a restart", 4),
        ([1641], "begun a restart", 4),
        ([740, 1223], "administrator's approval", 4),
        ([1602, 5004, 0x8A15010C, 0xC000013A], "cancelled", 4),
        ([1001, 1618], "another installation", 4),
        ([1003, 8006], "Visual Studio open", 4),
        ([5003, -1073720687, 2**32 - 1073720687], "could not download", 5),
        ([5007], "does not meet its requirements", 4),
        ([1, 1603], "installer failed", 4),
    ],
)
def test_each_exit_code_has_its_message(installer, codes, words, exit_code):
    for code in codes:
        installer(code, installs=False)
        with pytest.raises(ProvisionError) as raised:
            msvc.ensure_msvc(STACK, Context(reporter=User(agrees=False), install_msvc=True))
        report, lacking = raised.value.findings
        assert (words in report.summary, lacking.cause, raised.value.exit_code) == (True, "msvc-missing", exit_code)


@pytest.mark.parametrize(("code", "words"), [(3010, "asks for a restart"), (1603, "failed")])
def test_a_toolset_that_is_there_counts_whatever_the_code(installer, code, words):
    installer(code)
    user = User(agrees=False)
    msvc.ensure_msvc(STACK, Context(reporter=user, install_msvc=True))
    assert [(found.severity, words in found.summary) for found in user.warnings] == [("warning", True)]


def test_a_change_names_the_channel_that_the_installer_recorded(machine):
    studio = machine.visual_studio()
    record = json.dumps({"installationPath": str(studio), "channelId": "VisualStudio.17.Release"})
    put(machine.data / "Microsoft" / "VisualStudio" / "Packages" / "_Instances" / "1" / "state.json", record)
    arguments = needed_installation(STACK, machine.environ).arguments
    assert arguments[:5] == ["modify", "--installPath", str(studio), "--channelId", "VisualStudio.17.Release"]


def test_what_is_asked_of_the_installer(machine):
    def asked(stack=STACK):
        installation = needed_installation(stack, machine.environ)
        return installation and (
            installation.verb,
            [name.partition("Component.")[2] for name in installation.components],
        )

    machine.visual_studio(V14_29, year=2019)
    assert asked() == ("modify", ["Windows10SDK.19041"])
    machine.sdk()
    assert asked() is None
    # torch 2.12 is C++20, and Visual Studio 2019 offers no toolset for that.
    assert asked(Stack(platform="win-64", cuda=(12, 8), torch=(2, 12))) == ("install", ["VC.14.44.17.14.x86.x64"])
    newer = machine.visual_studio(V14_44)
    assert asked(Stack(platform="win-64", cuda=(12, 1), torch=(2, 12))) == ("modify", ["VC.14.38.17.8.x86.x64"])
    shutil.rmtree(toolset_folder(newer, V14_44) / "lib")
    assert asked(Stack(platform="win-64", cuda=(12, 8), torch=(2, 12))) == ("repair", [])
