"""The manual's links lead somewhere, and its commands are ones that the command line takes."""

import re
import shlex

import pytest
import typer

from provisioner.cli.app import COMMANDS, make_app
from tests.support.cli import REPOSITORY

PAGES = [REPOSITORY / "README.md", REPOSITORY / "envs/README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(REPOSITORY).as_posix())


def text_of(page):
    return page.read_text(encoding="utf-8")


def flags_of(verb):
    options = typer.main.get_command(make_app([verb])).commands[verb].params
    return {"--help", *(flag for option in options for flag in (*option.opts, *option.secondary_opts))}


@every_page
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.+)", text_of(path))
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], target


def wrong_commands(text):
    """Commands stand in backticks, in indented blocks or in fences. A line of prose may start with the name too."""
    fenced = "\n".join(re.findall(r"(?s)```\w*\n(.*?)```", text))
    commands = re.findall(r"(?m)(?:^ {4}(?:try: )?|`)provision ([a-z]+)((?: [^`#\n]*)?)(?=`|$|#)", text)
    commands += re.findall(r"(?m)^provision ([a-z]+)((?: [^#\n]*)?)", fenced)
    for verb, rest in commands:
        words = shlex.split(rest, posix=False)
        # What follows run's program is that program's.
        flags = [word for word in words[: 1 if verb == "run" else None] if re.fullmatch(r"--[a-z-]+", word)]
        if verb not in COMMANDS or not set(flags) <= flags_of(verb):
            yield f"provision {verb}{rest}"


@every_page
def test_commands(page):
    assert not list(wrong_commands(text_of(page)))


@pytest.mark.parametrize("form", ["Run `{}`.", "    {}", "```sh\n{}\n```"])
@pytest.mark.parametrize("command", ["provision biuld", "provision build --frce"])
def test_a_misspelt_command_is_found(form, command):
    assert list(wrong_commands(form.format(command))) == [command]


def test_the_readmes_commands_need_no_particular_shell():
    for block in re.findall(r"```sh\n(.*?)```", text_of(PAGES[0]), re.S):
        assert not re.search(r"&&|#|~|'|\$|/bin/", block), block


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]+)", text_of(PAGES[0])))
    assert linked == {page.relative_to(REPOSITORY).as_posix() for page in PAGES[2:]}
