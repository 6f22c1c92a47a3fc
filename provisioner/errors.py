"""Failures that a user can act on. Each carries findings and an exit code; one handler in `cli` prints them."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, TypeVar

from provisioner.findings import Finding

_E = TypeVar("_E", bound="ProvisionError")


class ProvisionError(Exception):
    exit_code: int = 1
    default_cause: ClassVar[str] = "failed"

    def __init__(self, summary: str, *, evidence: str = "", fix: str = "", cause: str = "", detail: str = "") -> None:
        super().__init__(summary)
        self.findings = [Finding(cause=cause or self.default_cause, summary=summary, evidence=evidence, fix=fix)]
        self.detail = detail
        """A tool's own output, shown with --verbose."""

    @classmethod
    def of(cls: type[_E], findings: Sequence[Finding]) -> _E:
        error = cls(findings[0].summary)
        error.findings = list(findings)
        return error


class CheckFailed(ProvisionError):
    """A check or a build failed."""


class BadInput(ProvisionError):
    exit_code = 2
    default_cause = "bad-input"


class NoStack(ProvisionError):
    exit_code = 3
    default_cause = "no-stack"


class MachineLacks(ProvisionError):
    """This machine lacks something, or the user has not consented to a channel."""

    exit_code = 4
    default_cause = "machine-lacks"


class NetworkOrDisk(ProvisionError):
    exit_code = 5
    default_cause = "network"


class Unreachable(NetworkOrDisk):
    """A channel or an index did not answer, or refused."""


class AlreadyReported(ProvisionError):
    """Steps failed, and each failure has been shown. The exit code is the one that they all have, or else 1."""

    def __init__(self, failures: Sequence[ProvisionError], summary: Sequence[Finding] = ()) -> None:
        super().__init__(str(failures[0]))
        self.findings = list(summary)
        codes = {failure.exit_code for failure in failures}
        self.exit_code = codes.pop() if len(codes) == 1 else 1


def cache_failure(folder: Path, evidence: str) -> NetworkOrDisk:
    return NetworkOrDisk(
        f"cannot write the metadata cache in {folder}",
        cause="disk",
        evidence=evidence,
        fix="free space there or make it writable, or name other folders in PIXI_CACHE_DIR and PROVISION_CACHE_DIR",
    )
