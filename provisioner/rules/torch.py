"""Rules about torch itself."""

from collections.abc import Iterator
from dataclasses import dataclass

from provisioner.findings import Finding
from provisioner.rules.stack import Stack
from provisioner.rules.tables import Row, rows, severity, span, table
from provisioner.rules.versions import Span, Version, dotted, version


@dataclass(frozen=True, kw_only=True)
class Cap:
    package: str
    below: Version
    cause: str
    why: str
    guessed: bool


@dataclass(frozen=True, kw_only=True)
class KnownWheel:
    """The wheels of one release of torch, as the table lists them."""

    torch: Version
    pythons: Span
    default_cuda: Version
    """Of the build that plain pip installs on x86-64 Linux."""
    cudas: tuple[Version, ...]
    """Of the builds on PyTorch's own index."""


def known_wheels() -> list[KnownWheel]:
    """Return torch's releases, the oldest first."""
    return [
        KnownWheel(
            torch=version(torch),
            pythons=span(row["python"]),
            default_cuda=version(row["default"]),
            cudas=tuple(map(version, row["cuda"])),
        )
        for row in table("torch")["wheel"]
        for torch in row["torch"]
    ]


def oldest_created() -> Version:
    return version(table("torch")["oldest_created"])


def floors(torch: Version) -> Row:
    """Return the C++ standard (`std`) and the oldest `gcc`, `msvc` and `cuda` of a release.

    Empty for an unknown one.
    """
    return next(iter(rows("torch", "floor", torch=torch)), {})


def caps(stack: Stack) -> list[Cap]:
    return [
        Cap(
            package=row["package"],
            below=version(row["below"]),
            cause=row["cause"],
            why=row["why"],
            guessed=row.get("guessed", False),
        )
        for row in rows("torch", "cap", torch=stack.torch)
        if row.get("windows", stack.windows) == stack.windows
        and row.get("origin", stack.torch_origin) == stack.torch_origin
    ]


def pytorch_channel_builds() -> list[tuple[Version, Version]]:
    """Return the torch and CUDA versions that the `pytorch` channel is known to have."""
    return [
        (version(torch), version(cuda))
        for row in table("torch")["channel"]
        for torch in row["torch"]
        for cuda in row["cuda"]
    ]


def conda_forge_builds(*, windows: bool) -> list[tuple[Version, Version]]:
    """Return the recent torch and CUDA versions that conda-forge is known to have."""
    return [
        (version(torch), version(cuda))
        for row in table("torch")["conda_forge"]
        for torch in row["torch"]
        for cuda in row["windows" if windows else "linux"]
    ]


def torch_has_cuda(stack: Stack) -> Iterator[Finding]:
    if stack.torch_cpu_only:
        yield Finding(
            cause="torch-cpu-only",
            summary=" ".join(filter(None, ["torch", dotted(stack.torch), "is a CPU-only build"])),
            evidence="it has no CUDA libraries to link against, and ignores CUDA_HOME",
            fix="install a CUDA build of torch",
        )


def cuda_is_new_enough(stack: Stack) -> Iterator[Finding]:
    floor = version(floors(stack.torch).get("cuda", ""))
    if Span(floor).below(stack.cuda):
        yield Finding(
            cause="cuda-torch-version-mismatch",
            summary=f"torch {dotted(stack.torch)} cannot be used with CUDA {dotted(stack.cuda[:2])}",
            evidence=f"torch {dotted(stack.torch[:2])} needs CUDA {dotted(floor)} or newer",
            fix=f"use CUDA {dotted(stack.torch_cuda or floor)}, or an older torch",
        )


def packages_within_caps(stack: Stack) -> Iterator[Finding]:
    installed = {"setuptools": stack.setuptools, "mkl": stack.mkl}
    for cap in caps(stack):
        if installed.get(cap.package, ()) >= cap.below:
            yield Finding(
                cause=cap.cause,
                severity=severity(cap.guessed),
                summary=f"{cap.package} {dotted(installed[cap.package])} is too new for torch {dotted(stack.torch)}",
                evidence=cap.why,
                fix=f'install "{cap.package}<{dotted(cap.below)}"',
            )
