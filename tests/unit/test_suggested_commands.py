import shlex
from dataclasses import fields, replace

import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st

from provisioner.cli.app import make_app
from provisioner.cli.commands.project import change_of, context_of
from provisioner.cli.options import StackOptions, with_options
from provisioner.project.stacks import for_stack
from provisioner.resolve.request import Request
from provisioner.workflows.command_line import CommandLine, merge_request

STORED = Request(cuda=(12, 9), torch=(2, 10), platforms=("linux-64",), packages=("glm",))
FLAGS = [
    *("--cuda=12.8", "--torch=2.9", "--python=3.11", "--gcc=12", "--torch-from=wheels", "--toolkit=nvidia"),
    *("--platform=win-64", "--gpu=RTX 4090", "--with=numpy<2", "--channel=own", "--no-scan", "--no-ccache"),
    *("--no-requirements", "--port", "--build", "--dry-run", "--no-verify", "--yes", "--offline", "--install-msvc"),
    *("--force", "--find-links=wheels", "--entry=train.py", "--driver=535.104.05", "--stack=cluster"),
]
app = typer.Typer()


@app.command()
@with_options
def parse(*, options: StackOptions):
    parsed.append(options)


parsed, parser = [], typer.main.get_command(app)


def command_line(verb, arguments):
    parser(list(arguments), standalone_mode=False)
    given = parsed.pop()
    change = change_of(given)
    asked = merge_request(STORED, change.fields, afresh=verb == "create")
    return CommandLine(verb=verb, change=change, context=context_of(given), stored=STORED, asked=asked)


def test_no_flag_is_left_untried():
    parser(FLAGS, standalone_mode=False)
    options, usual = parsed.pop(), StackOptions()
    untried = {field.name for field in fields(options) if getattr(options, field.name) == getattr(usual, field.name)}
    assert untried == {"no_install", "as_json", "verbose"}


@settings(max_examples=40)
@given(
    st.sampled_from(["create", "update"]), st.lists(st.sampled_from(FLAGS), unique=True), st.sampled_from([(), (2, 8)])
)
def test_a_suggested_command_asks_for_all_that_was_asked(verb, arguments, torch):
    first = command_line(verb, arguments)
    suggested = replace(first.asked, torch=torch)
    printed = for_stack(first.with_request(suggested), "cluster" * first.change.names_stack)
    again = command_line(verb, shlex.split(printed)[2:])
    assert again.asked == suggested
    assert replace(again.change, fields={}) == replace(first.change, fields={})
    assert replace(again.context, reporter=None) == replace(first.context, reporter=None)


@pytest.mark.parametrize("verb", ["create", "update", "add", "remove", "install", "build", "wheel", "run", "shell"])
def test_each_command_that_may_suggest_install_msvc_takes_it(verb):
    command = typer.main.get_command(make_app([verb])).commands[verb]
    assert any("--install-msvc" in parameter.opts for parameter in command.params)
