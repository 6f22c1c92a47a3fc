"""Turn the output of a failed pixi, conda or pip into an error with a cause and a fix."""

import re
from typing import Literal, NamedTuple

from provisioner.errors import BadInput, CheckFailed, NetworkOrDisk, NoStack, ProvisionError
from provisioner.pixi.text import LOCK
from provisioner.redact import printable

Tool = Literal["pixi", "conda", "pip"]

_MAX_EVIDENCE_LINES = 14
# On some failures pixi and conda go on to print every variable, secrets among them.
_VARIABLES_FOLLOW = r"(?i)\bstdout:|_RATTLER_ENV_START_|environment variables:"
_FIRST_ERROR: dict[Tool, str] = {"pixi": "^Error", "conda": r"Error\b|^(error|critical) ", "pip": "^(ERROR|error):"}


class _Meaning(NamedTuple):
    signs: dict[Tool, str]
    kind: type[ProvisionError]
    cause: str
    summary: str
    fix: str = ""
    """{tool} stands for the tool's name."""


_FULL = r"no space left|disk quota|not enough space|(os error|errno) (28|112|122)\b"
_FORBIDDEN = r"permission denied|read-only file system|access is denied"
_MEANINGS = [
    _Meaning(
        {"pixi": _FULL},
        NetworkOrDisk,
        "disk",
        "the disk is full",
        "free some space; `pixi clean cache` empties the package cache",
    ),
    _Meaning({"conda": _FULL, "pip": _FULL}, NetworkOrDisk, "disk", "the disk is full", "free some space"),
    _Meaning(
        {"pixi": "not up-to-date with the workspace"},
        CheckFailed,
        "stale-lock",
        f"{LOCK} does not match the manifest",
        "provision update",
    ),
    _Meaning(
        {"pixi": "conda environment is required"},
        BadInput,
        "lock-needs-install",
        "pixi cannot lock a PyPI dependency without installing the environment and running its build script",
        "run the command without --no-install, or give that package static [project] metadata",
    ),
    _Meaning(
        {
            "pixi": "hash mismatch|sha256.*(mismatch|expected)",
            "conda": "checksum ?mismatch|(md5|sha256).*(mismatch|n.t match)|incorrect downloads|not valid: ",
            "pip": "do not match the hashes",
        },
        NetworkOrDisk,
        "hash-mismatch",
        "a download does not have the hash in the lock",
        "check that the mirror or proxy serves the channel's own files",
    ),
    _Meaning(
        {"pixi": "404 Not Found"},
        NetworkOrDisk,
        "network",
        "the channel answered 404 Not Found",
        "check pixi's mirrors; if a package has been withdrawn, run: provision update",
    ),
    _Meaning(
        {"pixi": _FORBIDDEN, "conda": f"{_FORBIDDEN}|Not?Writable", "pip": _FORBIDDEN},
        NetworkOrDisk,
        "disk",
        "a file may not be written",
    ),
    _Meaning(
        {"pixi": "failed to link|failed to collect prefix records|currently installed packages"},
        CheckFailed,
        "damaged-environment",
        "the environment or the package cache is damaged",
        "provision install --repair",
    ),
    _Meaning(
        {"pixi": r"\b(401 Unauthorized|403 Forbidden)"},
        NetworkOrDisk,
        "network",
        "a channel or an index refused access",
        "store its credential with: pixi auth login HOST",
    ),
    _Meaning(
        {
            "pixi": "failed to (fetch|download)|error sending request|HTTP status|timed out|dns error",
            "conda": r"Conda(HTTP|SSL)Error|download|transfer|connection|offline|\b40[134]\b|timed out|IncompleteRead",
            "pip": "HTTP error|Max retries|timed out|connection",
        },
        NetworkOrDisk,
        "network",
        "a download failed",
        "check the network, pixi's mirrors, and {tool}'s proxy and credentials",
    ),
    _Meaning(
        {"pixi": "cannot solve|failed to solve|unsatisfiable"},
        NoStack,
        "no-stack",
        "pixi cannot lock the manifest with this stack",
        "change the dependency that it names",
    ),
    _Meaning({"pixi": r"(pixi|pyproject)\.toml|requires pixi"}, BadInput, "bad-input", "pixi cannot use the manifest"),
]


def failure(verb: str, output: str, tool: Tool = "pixi") -> ProvisionError:
    # Redaction comes first, since a line that is cut short could hold half a credential.
    shown = printable(re.split(_VARIABLES_FOLLOW, output)[0])
    lines = [line.strip() for line in shown.splitlines() if line.strip() and "Diagnostic severity" not in line]
    errors = (number for number, line in enumerate(lines) if re.search(_FIRST_ERROR[tool], line))
    lines = lines[next(errors, -_MAX_EVIDENCE_LINES) :]
    evidence = "\n".join(line[:400] for line in lines[:_MAX_EVIDENCE_LINES])
    for signs, kind, cause, summary, fix in _MEANINGS:
        # conda follows an error with general advice, which names other faults.
        if tool in signs and re.search(signs[tool], evidence if tool == "conda" else "\n".join(lines), re.I):
            return kind(summary, cause=cause, evidence=evidence, fix=fix.format(tool=tool), detail=shown)
    return CheckFailed(f"{tool} {verb} failed", cause=f"{tool}-failed", evidence=evidence, detail=shown)
