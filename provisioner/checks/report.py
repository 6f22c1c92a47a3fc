"""Format a surveyed machine as a table, as JSON, or as a report without user names and secrets."""

import getpass
import platform
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from provisioner import __version__
from provisioner.checks.toolkit import why_chosen
from provisioner.findings import Finding, label_fix
from provisioner.machine.compilers import HostCompiler
from provisioner.machine.headers import Located
from provisioner.machine.programs import Program
from provisioner.machine.survey import Machine
from provisioner.redact import printable
from provisioner.rendering import render
from provisioner.rules.versions import dotted

_SECRET_NAME = re.compile(r"(?i)token|secret|passw|credential|(^|_)(key|pass|pat|auth)($|_)|apikey")
_SECRET_FLAG = re.compile(r"(?i)((?:token|secret|password|passwd|api[_-]?key)\w{0,20}=)\S+")
# A Windows account's folder may have spaces in its name.
_HOMES = re.compile(r"(?i)(/home[0-9]?/|[\\/]Users[\\/]+)(?:(?<![e0-9]/)[^\\/\n;:\"']{1,60}(?=[\\/])|[\w.@~-]+)")
# These name no person, and the report needs them as words.
_COMMON = {"root", "user", "admin", "ubuntu", "build", "default", "cuda", "torch", "python", "conda", "nvidia", "gpu"}
Row = tuple[str, str, str]
_VARIABLES = (
    *("CUDA_HOME", "CUDA_PATH", "PYTORCH_NVCC", "CUDNN_HOME", "CUDNN_PATH", "CC", "CXX", "NVCC_PREPEND_FLAGS"),
    *("NVCC_APPEND_FLAGS", "TORCH_CUDA_ARCH_LIST", "FORCE_CUDA", "MAX_JOBS", "CUDA_VISIBLE_DEVICES"),
    *("TORCH_EXTENSIONS_DIR", "LD_LIBRARY_PATH", "DISTUTILS_USE_SDK", "VSCMD_ARG_TGT_ARCH", "VCTOOLSVERSION"),
)


def own_names() -> list[str]:
    """Return this machine's name and the account's."""
    names = [platform.node()]
    # A container's user may have no name.
    with suppress(KeyError, OSError, ImportError):
        names.append(getpass.getuser())
    return names


def anonymise(text: str, environ: Mapping[str, str], names: Iterable[str] = ()) -> str:
    """Remove secrets, home folders and user names from a text, and also the words in `names`."""
    text = _SECRET_FLAG.sub(r"\1***", printable(text))
    secrets = [value for name, value in environ.items() if _SECRET_NAME.search(name) and len(value) >= 6]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    homes = [environ.get(name, "").rstrip("/\\") for name in ("HOME", "USERPROFILE")]
    for home in filter(lambda folder: len(folder) > 3, homes):
        spelled = r"[\\/]+".join(map(re.escape, re.split(r"[\\/]+", home)))
        text = re.sub(rf"(?i)(?<![\w.-]){spelled}(?![\w.-])", "~", text)
    text = _HOMES.sub(r"\1<user>", text)
    accounts = [environ.get(name, "") for name in ("USER", "USERNAME", "LOGNAME", "SUDO_USER")]
    for name in sorted({*accounts, *names}, key=len, reverse=True):
        if name and name.lower() not in _COMMON:
            # A very short name is taken only for a whole folder's.
            before, after = (r"(?<![^\W_])", r"(?![^\W_])") if len(name) > 2 else (r"(?<=[\\/])", r"(?=[\\/])")
            text = re.sub(f"(?i){before}{re.escape(name)}{after}", "<user>", text)
    return text


def table(machine: Machine, project: Path | None) -> list[Row]:
    """Return a row for each part: its name, what was found, and where or why."""
    python, tools = machine.python, machine.tools
    kind = f" ({python.kind})" if python.kind else ""
    if project and not (python.version or python.stopped):
        return [("project", project.name, f"{project}; its environment was not examined"), *_gpu_rows(machine)]
    return [
        *([("project", project.name, str(project))] if project else []),
        *_gpu_rows(machine),
        ("Python", f"{dotted(python.version) or 'unknown'}{kind}", str(python.executable)),
        _torch_row(machine),
        *_nvcc_rows(machine),
        *_compiler_rows(machine),
        ("ninja", _describe_program(tools.ninja), tools.ninja.path),
        ("cuDNN", *_describe_header(machine.file("cudnn.h"))),
        ("Python.h", *(_describe_header(machine.file("Python.h")) if python.version else ("unknown", ""))),
    ]


def facts(machine: Machine) -> dict[str, Any]:
    """Return the facts for --json. What is unknown or absent is null."""
    python, torch, tools, driver = machine.python, machine.python.torch, machine.tools, machine.driver

    def program(tool: Program) -> dict[str, Any]:
        return {"path": tool.path or None, "version": dotted(tool.version) or None, "problem": tool.problem or None}

    def header(name: str) -> dict[str, Any] | None:
        file = machine.file(name)
        found = {"folder": file.folder, "version": dotted(file.numbers) or None, "on_include_path": file.searched}
        return found if file.folder else None

    return {
        "platform": machine.platform,
        "driver": {"version": driver.release or None, "cuda": dotted(driver.cuda) or None},
        "gpus": [{"name": gpu.name, "capability": dotted(gpu.capability)} for gpu in machine.gpus],
        "python": {"path": str(python.executable), "version": dotted(python.version) or None, "kind": python.kind},
        "torch": torch
        and {
            "path": str(torch.folder),
            "version": torch.release or None,
            "cuda": dotted(torch.cuda) or None,
            "imports": torch.imported,
            "architectures": list(map(dotted, torch.architectures)),
        },
        "cuda_home": tools.cuda.root.path or None,
        "nvcc": [
            program(nvcc)
            | {"found_by": nvcc.found_by, "used": nvcc is tools.cuda.used}
            | ({"why": why_chosen(tools.cuda)} if nvcc is tools.cuda.used else {})
            for nvcc in tools.cuda.found
        ],
        "host_compiler": program(tools.host) | {"kind": tools.host.kind or None},
        "cxx": program(tools.cxx) | {"kind": tools.cxx.kind or None},
        "ninja": program(tools.ninja),
        "cudnn": header("cudnn.h"),
        "python_headers": header("Python.h"),
    }


def markdown(rows: Sequence[Row], machine: Machine, findings: Sequence[Finding], clear: Callable[[str], str]) -> str:
    """Render the report. `clear` removes what is private from the facts; the findings are shown as given."""
    return render(
        "doctor/report.md.j2",
        version=__version__,
        platform=machine.platform,
        rows=[(part, clear(found), clear(where)) for part, found, where in rows],
        variables=clear(_list_variables(machine.environ)),
        findings=findings,
        label_fix=label_fix,
        cell=_code_span,
        block=_code_block,
    )


def _list_variables(environ: Mapping[str, str]) -> str:
    return "\n".join(f"{name}={environ[name]}" for name in _VARIABLES if name in environ)


def _code_span(text: str) -> str:
    """Return a table cell in which nothing is read as markup."""
    text = " ".join(printable(text).split()).replace("|", "\\|")
    ticks = _ticks(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`" if text else ""


def _code_block(text: str) -> str:
    text = printable(text)
    return f"{_ticks(text, 3)}text\n{text}\n{_ticks(text, 3)}"


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _gpu_rows(machine: Machine) -> Iterator[Row]:
    driver = machine.driver
    if driver.version:
        yield "driver", driver.release, f"runs CUDA up to {dotted(driver.cuda)}" if driver.cuda else ""
    else:
        yield "driver", "unknown" if driver.problem or machine.gpus else "not found", driver.problem
    for gpu, count in Counter(machine.gpus).items():
        yield "GPU", f"{count} x {gpu}" if count > 1 else str(gpu), f"compute capability {dotted(gpu.capability)}"
    if not machine.gpus:
        yield "GPU", "unknown" if driver.problem else "not found", ""


def _torch_row(machine: Machine) -> Row:
    torch = machine.python.torch
    if not torch:
        return "torch", "not installed" if machine.python.version else "unknown", ""
    cuda = "CPU only" if torch.cpu_only else "ROCm" if torch.rocm else f"CUDA {dotted(torch.cuda) or 'unknown'}"
    state = "" if torch.imported else "; does not import"
    return "torch", f"{torch.release or 'unknown'}, {cuda}", f"{torch.folder}{state}"


def _nvcc_rows(machine: Machine) -> Iterator[Row]:
    cuda, torch = machine.tools.cuda, machine.python.torch
    verb = "uses" if torch and torch.cuda else "built with CUDA would use"
    if not (cuda.used and cuda.used.path):
        yield "nvcc", "not found", f"torch looks in {cuda.root.path}" if cuda.root.path else ""
    for nvcc in cuda.found:
        if nvcc is cuda.used:
            yield "nvcc", _describe_program(nvcc), f"{nvcc.path}\ntorch {verb} this one: {why_chosen(cuda)}"
        else:
            yield "other nvcc", _describe_program(nvcc), f"{nvcc.path} (from {nvcc.found_by})"


def _compiler_rows(machine: Machine) -> Iterator[Row]:
    def row(title: str, compiler: HostCompiler) -> Row:
        kind = {"msvc": "MSVC"}.get(compiler.kind, compiler.kind) if compiler.version else ""
        return (
            title,
            f"{kind} {_describe_program(compiler)}".strip(),
            f"{compiler.path or compiler.name} (from {compiler.source})",
        )

    tools = machine.tools
    yield row("host compiler", tools.host)
    if not machine.windows:
        yield row("C++ compiler", tools.cxx)
    for studio in tools.studios:
        yield "Visual Studio", ", ".join(toolset.version for toolset in studio.toolsets) or "no C++ tools", studio.path
    if machine.windows:
        yield "Windows SDK", ", ".join(sdk.version for sdk in tools.sdks) or "not found", ""


def _describe_program(program: Program) -> str:
    return dotted(program.version) or ("unknown" if program.path else "not found")


def _describe_header(file: Located) -> tuple[str, str]:
    if not file.folder:
        return "not found", ""
    return dotted(file.numbers) or "found", file.folder + ("" if file.searched else " (not on the include path)")
