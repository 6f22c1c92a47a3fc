"""Named stacks: their names, and how each one's table lies over [tool.provision]."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from provisioner.errors import BadInput
from provisioner.pixi.text import DEFAULT_STACK

MAX_STACKS = 16
OWN_KEYS = ("cuda", "torch", "python", "gcc", "toolkit", "torch-from", "platforms", "gpus", "driver", "glibc")
"""These say which stack it is, so a named stack never takes them from [tool.provision]."""
PROJECT_KEYS = ("format", "exports", "stacks")
_ON_BY_DEFAULT = ("scan", "ccache")
_COMMAND = re.compile(
    r"\bprovision (create|update|install|build|run|shell|fix|verify|doctor|wheel|pack)\b(?=([^\n`]*))"
)


def parse_stack_name(text: str) -> str:
    """Read a name, which is also that of a pixi environment and of a folder."""
    name = text.strip().lower()
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,31}", name) or re.fullmatch(r"con|prn|aux|nul|(com|lpt)[0-9]", name):
        plain = re.sub(r"[^a-z0-9]+", "-", name).strip("-")[:32]
        raise BadInput(
            f"{text[:80]!r} is not a name for a stack",
            evidence="a name has up to 32 letters, digits and dashes, and is none of Windows' device names",
            fix=f"--stack {plain}" if plain not in ("", name) else "",
        )
    return name


def feature_of(stack_name: str) -> str:
    return "provision" if stack_name == DEFAULT_STACK else f"provision-{stack_name}"


def named_tables(table: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the tables below [tool.provision.stacks]."""
    stacks = table.get("stacks", {})
    if not isinstance(stacks, dict) or not all(isinstance(own, dict) for own in stacks.values()):
        raise BadInput("in [tool.provision], stacks holds a table for each", evidence="as [tool.provision.stacks.NAME]")
    if len(stacks) >= MAX_STACKS:
        raise BadInput(f"there are {len(stacks) + 1} stacks; the limit is {MAX_STACKS}")
    for name, own in stacks.items():
        if name == DEFAULT_STACK or parse_stack_name(name) != name:
            raise BadInput(f"in [tool.provision.stacks], a name is in lower case, and is not {DEFAULT_STACK}: {name}")
        if shared := next((key for key in PROJECT_KEYS if key in own), ""):
            raise BadInput(f"in [tool.provision.stacks.{name}], {shared} belongs in [tool.provision]")
    return stacks


def table_for(table: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return all the keys that hold for a stack. One that does not exist yet gets those that the stacks share."""
    if name == DEFAULT_STACK:
        return {key: value for key, value in table.items() if key != "stacks"}
    shared = {key: value for key, value in table.items() if key not in (*OWN_KEYS, "stacks")}
    return shared | named_tables(table).get(name, {})


def overlay(wanted: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """Return the table with which a named stack has the `wanted` keys, given those of [tool.provision]."""
    shared = {key: value for key, value in top.items() if key not in (*OWN_KEYS, *PROJECT_KEYS)}
    defaults = {key: key in _ON_BY_DEFAULT or type(value)() for key, value in shared.items()}
    own = {key: value for key, value in wanted.items() if key not in PROJECT_KEYS}
    return {key: value for key, value in (defaults | own).items() if shared.get(key) != value}


def carry_over(
    before: Mapping[str, Any], after: Mapping[str, Any], other: Mapping[str, Any], own_extensions: Collection[str]
) -> dict[str, Any]:
    """Make the change from `before` to `after` in another stack's keys. `own_extensions` were chosen for that stack."""
    result = dict(other)
    for key in {*before, *after} - {*OWN_KEYS, *PROJECT_KEYS}:
        old, new = before.get(key), after.get(key)
        if isinstance(old or new, list):
            gone = [each for each in old or () if each not in (new or ()) and _name(each) not in own_extensions]
            added = [each for each in new or () if each not in (old or ()) and _name(each) not in own_extensions]
            replaced = set(map(_name, added)) - {""}
            kept = [each for each in other.get(key, ()) if each not in gone and _name(each) not in replaced]
            # In the same order where it can be, so that the stack needs no list of its own.
            listed = [*kept, *(each for each in added if each not in kept)]
            result[key] = new if new and all(each in new for each in listed) and len(new) == len(listed) else listed
        elif other.get(key) == old:
            result[key] = new
    return {key: value for key, value in result.items() if value not in (None, [])}


def _name(entry: Any) -> str:
    return str(entry.get("name", "")) if isinstance(entry, Mapping) else ""


def for_stack(text: str, name: str) -> str:
    """Add --stack to each command in a text that would otherwise work on another stack."""

    def with_flag(command: re.Match[str]) -> str:
        is_settled = "--stack" in command[2] or (command[1] not in ("create", "update") and "--python" in command[2])
        return command[0] if is_settled else f"{command[0]} --stack {name}"

    return _COMMAND.sub(with_flag, text) if name else text
