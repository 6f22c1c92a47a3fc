"""Help, completion, and the shape of findings."""

import logging
import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
import typer

from provisioner.cli import output
from provisioner.cli.app import COMMANDS, invoke, make_app
from provisioner.findings import Finding
from provisioner.repairs import AddPackages, FixPython, with_repair

FAULT = Finding(cause="import-failed", summary="ops does not import")


@pytest.fixture(autouse=True)
def fresh_output(monkeypatch):
    monkeypatch.setattr(logging.getLogger("provisioner"), "handlers", [])
    monkeypatch.setattr(output, "settings", type(output.settings)())
    monkeypatch.setattr(output, "result", {})


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_that_parse_and_no_types(name, capsys):
    assert invoke([name, "--help"]) == 0
    usage, examples = capsys.readouterr().out.split("\nExamples:\n")
    assert not re.search(r"<[a-z]|\[\[|\[default|\[required|x>=|<=x|None", usage)
    command = typer.main.get_command(make_app([name])).commands[name]
    for example in examples.splitlines():
        assert example.startswith(f"  provision {name}")
        command.make_context(name, shlex.split(example)[2:])


def test_the_list_of_commands_cuts_no_summary_short(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    invoke([])
    assert "..." not in capsys.readouterr().out.partition("Commands:")[2]


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish", "powershell"])
@pytest.mark.parametrize(
    ("line", "expected"),
    [("doc", "doctor"), ("create --cuda 12 --cuda 13 --dry", "--dry-run"), ("export do", "docker")],
)
def test_completion(shell, line, expected, capsys, monkeypatch):
    words = f"provision {line}"
    variables = {
        "_PROVISION_COMPLETE": f"complete_{shell}",
        "COMP_WORDS": words,
        "COMP_CWORD": str(len(line.split())),
        "_TYPER_COMPLETE_ARGS": words,
        "_TYPER_COMPLETE_WORD_TO_COMPLETE": line.split()[-1],
        "_TYPER_COMPLETE_FISH_ACTION": "get-args",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit):
        invoke([])
    assert expected in capsys.readouterr().out


def test_findings_with_one_fix_share_one_try_line_and_alternatives_follow(capsys):
    fix = "provision install\nor by hand: first this\nthen that\nor: provision doctor"
    output.findings([FAULT.with_fix(fix), Finding(cause="wrong-tool", summary="gcc is missing", fix=fix)])
    assert capsys.readouterr().out.splitlines()[2:] == [
        "try: provision install",
        " or: by hand: first this",
        "     then that",
        " or: provision doctor",
    ]
    assert [entry["fix"] for entry in output.result["findings"]] == [fix, fix]


def test_a_repair_gives_the_try_line_and_stays_out_of_the_json(capsys):
    finding = with_repair(FAULT, AddPackages(names=("einops",)))
    output.findings([finding])
    assert capsys.readouterr().out.endswith("try: provision add einops\n")
    keys = ["cause", "severity", "summary", "evidence", "fix"]
    assert list(output.result["findings"][0]) == [field.name for field in fields(Finding)] == keys


def test_another_fix_drops_the_repair():
    finding = with_repair(FAULT, FixPython(python=Path("python")))
    assert finding.fix.startswith("provision fix --python python")
    assert finding.with_fix("") == FAULT
