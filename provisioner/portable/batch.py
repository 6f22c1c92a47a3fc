"""Variable changes for PowerShell, and as a batch file that means the same in every code page.

cmd.exe reads a script in the console's code page, which may lack a character of the user's name. File names reach it
whole. So the script is ASCII, and takes each other word from the name of an empty file beside it.
"""

from __future__ import annotations

import json
import os
import re
from typing import Mapping

from .cmd import LINE_LIMIT, length

SCRIPT = "apply.bat"
_WORD = re.compile(r"[0-9A-Za-z]{0,16}[^\x00-\x7f][0-9A-Za-z\x80-\U0010ffff]{0,32}")


def batch_files(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the text of SCRIPT and of the files that it reads, by name. An empty value removes the variable."""
    words: dict[str, str] = {}
    files: dict[str, str] = {}
    body = []

    def refer(word: re.Match[str]) -> str:
        return "%{}%".format(words.setdefault(word[0], f"_p{len(words)}"))

    for name, value in variables.items():
        assignment = re.sub("[\r\n\x1a]", " ", f"{name}={value}")
        text = _WORD.sub(refer, assignment.replace("%", "%%"))
        lines = [f"@set {_quoted(text)}"]
        if "!" in text:
            # A caller may have delayed expansion on. Only what that expands is then safe from it.
            late = re.sub("[!^]", lambda match: "!_pb!" if match[0] == "!" else "!_pc!", text)
            lines = [f'@if not "!!"=="" set {_quoted(text)}', f'@if "!!"=="" set {_quoted(late)}']
            files.update(_pb="!\r\n", _pc="^\r\n")
        if max(len(lines[-1]), length([assignment]) + len(lines[0]) - len(text)) > LINE_LIMIT:
            lines = [f"@echo provision: {re.sub('[^A-Za-z0-9_]', '_', name)} is too long for cmd.exe to set 1>&2"]
        body += lines
    temporary = [*files, *words.values()]
    before = [f"@set /p {name}=<{name}" for name in files]
    for index, (word, name) in enumerate(words.items()):
        files[f"{word}.{index:03}"] = ""
        before.append(f'@for %%f in (*.{index:03}) do @set "{name}=%%~nf"')
    if before:
        before = ['@pushd "%~dp0"', *before, "@popd"]
    return {**files, SCRIPT: "".join(f"{line}\r\n" for line in [*before, *body, *(f'@set "{n}="' for n in temporary)])}


def hand_over(variables: Mapping[str, str], parent: str) -> int:
    """Write the files to a new folder, provision-NUMBER, and give that number."""
    number = 1000 + os.getpid()
    while os.path.exists(os.path.join(parent, f"provision-{number}")):
        number += 1_000_003
    folder = os.path.join(parent, f"provision-{number}")
    os.makedirs(folder)
    for name, text in batch_files(variables).items():
        with open(os.path.join(folder, name), "wb") as file:
            file.write(text.encode("ascii"))
    return number


def ps1(variables: Mapping[str, str]) -> str:
    """Format data for activate.ps1, in ASCII. Each value follows its name, or PowerShell could read it as a date."""
    return json.dumps([f"{name}={value}" for name, value in variables.items()]) + "\n"


def _quoted(text: str) -> str:
    """Quote a text for cmd.exe, where every quote inside it turns quoting off or on again."""
    parts = text.split('"')
    parts[1::2] = [re.sub(r"[\^&|<>()]", r"^\g<0>", part) for part in parts[1::2]]
    return '"{}"'.format('"'.join(parts))
