"""Writing [tool.provision] into a manifest's text, keeping the comments in it."""

from collections.abc import Sequence
from typing import Any

import tomlkit
from tomlkit.items import Array

from provisioner import toml
from provisioner.project.project import subtable
from provisioner.project.settings import KEYS, Settings, settings_table


def with_settings(text: str, settings: Settings) -> str:
    wanted = settings_table(settings)
    stored = subtable(toml.loads(text), "tool").get("provision")
    if stored is None:
        lines = "".join(f"{key} = {_item(value).as_string()}\n" for key, value in wanted.items())
        return f"{text.rstrip()}\n\n[tool.provision]\n{lines}"
    document: Any = tomlkit.parse(text)
    table = document["tool"]["provision"]
    for key in KEYS:
        if key not in wanted:
            table.pop(key, None)
        elif stored.get(key) == wanted[key]:
            continue
        elif isinstance(table.get(key), Array):
            _edit_list(table[key], stored[key], wanted[key])
        else:
            if isinstance(stored.get(key), list):
                del table[key]  # It was written as [[tables]].
            table[key] = _item(wanted[key])
    return tomlkit.dumps(document)


def _edit_list(array: Array, old: Sequence[Any], new: Sequence[Any]) -> None:
    """Entries that stay keep their lines, and so their comments."""
    present = list(old)
    for at in reversed(range(len(present))):
        if present[at] not in new:
            del array[at], present[at]
    for at, value in enumerate(new):
        if present[at : at + 1] != [value]:
            array.insert(at, _inline(value))
            present.insert(at, value)
    for at in reversed(range(len(new), len(present))):
        del array[at]


def _item(value: Any) -> Any:
    """A list of tables gets a line for each."""
    if isinstance(value, list) and any(isinstance(entry, dict) for entry in value):
        return tomlkit.array("[\n" + "".join(f"    {inline_text(entry)},\n" for entry in value) + "]")
    return tomlkit.item(value)


def _inline(value: Any) -> Any:
    return tomlkit.value(inline_text(value))


def inline_text(value: Any) -> str:
    """A value as TOML on one line."""
    if isinstance(value, dict):
        pairs = (f"{tomlkit.key(key).as_string()} = {inline_text(part)}" for key, part in value.items())
        return "{ " + ", ".join(pairs) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(inline_text, value))}]"
    return str(tomlkit.item(value).as_string())
