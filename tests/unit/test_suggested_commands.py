import shlex
from dataclasses import fields, replace

import typer
from hypothesis import given, settings
from hypothesis import strategies as st

from provisioner.cli.commands.project import change_options, context_of
from provisioner.cli.options import StackOptions, with_stack_options
from provisioner.project.settings import Settings
from provisioner.resolve.request import Request
from provisioner.workflows.change_options import Change, merged

STORED = Settings(request=Request(cuda=(12, 9), torch=(2, 10), platforms=("linux-64",), packages=("glm",)))
FLAGS = [
    *("--cuda=12.8", "--torch=2.9", "--python=3.11", "--gcc=12", "--torch-from=wheels", "--toolkit=nvidia"),
    *("--platform=win-64", "--gpu=RTX 4090", "--with=numpy<2", "--channel=own", "--no-scan", "--no-ccache"),
    *("--no-requirements", "--port", "--build", "--dry-run", "--no-verify", "--yes", "--offline", "--install-msvc"),
]
app = typer.Typer()


@app.command()
@with_stack_options
def parse(*, options):
    parsed.append(options)


parsed, parser = [], typer.main.get_command(app)


def change_of(verb, arguments):
    parser(list(arguments), standalone_mode=False)
    given = parsed.pop()
    options = change_options(given)
    request = merged(STORED.request, options.changes, afresh=verb == "create")
    return Change(
        verb=verb,
        manifest=None,
        stored=STORED,
        request=request,
        keep_stack=True,
        options=options,
        context=context_of(given),
    )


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
    change = change_of(verb, arguments)
    suggested = replace(change.request, torch=torch)
    again = change_of(verb, shlex.split(change.command(suggested))[2:])
    assert again.request == suggested
    assert replace(again.options, changes={}) == replace(change.options, changes={})
    assert replace(again.context, reporter=None) == replace(change.context, reporter=None)
