"""The provision commands that mend a fault, filled in from the log."""

from dataclasses import replace
from functools import cache

from provisioner.explain.signatures import Case
from provisioner.explain.situation import Situation, quoted
from provisioner.findings import errors
from provisioner.rules import architectures
from provisioner.rules.judge import judge
from provisioner.rules.stack import Stack
from provisioner.rules.tables import span
from provisioner.rules.torch import conda_forge_builds, oldest_created, pytorch_channel_builds
from provisioner.rules.versions import dotted

_OLDEST_PYTHON = (3, 8)


def keeping_python(mended_by: str, situation: Situation, seen: Stack) -> str:
    """The command for the Python that the user has; empty if its torch is part of the fault."""
    if mended_by not in ("toolchain", "port") or not _torch_is_sound(seen):
        return ""
    python = quoted(situation.python or "python")
    if situation.step == "jit":
        if mended_by == "port":
            # A package that compiles itself keeps its sources and flags where port does not look.
            return "" if "installed_sources" in situation.traits else "provision port --write"
        if situation.script:
            return f"provision run --python {python} python {quoted(situation.script)}"
        return f"provision shell --python {python}"
    build = f"provision build --python {python}" + (" --port" if mended_by == "port" else "")
    if situation.guessed:
        return f"end this with the folder, git URL or requirement that the package came from: {build}"
    return f"{build} {quoted(situation.target)}" if situation.target else ""


def new_environment(mended_by: str, case: Case, situation: Situation, seen: Stack) -> str:
    """The command for a repository whose Python can be replaced; empty if the rules allow no stack.

    Only the resolver knows what the channels offer, so this names no version but a limit that the fault sets.
    """
    in_repository = "folder" in situation.traits or (situation.step == "jit" and "triton" not in situation.traits)
    if not (mended_by or case.package) or not in_repository or "embedded" in situation.traits:
        return ""
    # A dropped architecture is more often a leftover in setup.py than the user's GPU.
    gpus = () if case.cause == "nvcc-dropped-arch" else seen.gpus
    port = mended_by == "port" and situation.step == "build"
    cudas, torches = span("" if port else case.cuda), span("" if port else case.torch)
    if mended_by == "port" and not (port or cudas.high or torches.high):
        return ""
    stacks = _consistent(Stack(platform=seen.platform, gpus=gpus))
    fitting = [stack for stack in stacks if stack.cuda in cudas and stack.torch in torches]
    if not fitting or not all(architectures.cudas_for(gpu.capability) for gpu in gpus):
        return ""
    options = [] if situation.step == "jit" else ["--build"]
    options += ["--port"] if port else []
    options += [f"--cuda {max(stack.cuda[0] for stack in fitting)}"] if cudas.high else []
    options += [f"--torch {dotted(max(stack.torch for stack in fitting))}"] if torches.high else []
    options += [f"--gpu {dotted(gpu.capability)}" for gpu in gpus]
    options += [f"--with {case.package}"] if case.package else []
    return " ".join(["provision create", *options])


def _torch_is_sound(seen: Stack) -> bool:
    """Whether some toolchain fits the torch in the log, as far as the log tells."""
    if seen.torch_cpu_only or (seen.torch and seen.torch < oldest_created()):
        return False
    if seen.python and seen.python < _OLDEST_PYTHON:
        return False
    if seen.torch_cuda and seen.torch_cuda < min(cuda for _, cuda in pytorch_channel_builds()):
        return False
    matched = Stack(platform=seen.platform, torch=seen.torch, torch_cuda=seen.torch_cuda, cuda=seen.torch_cuda)
    return not errors(judge(replace(matched, gpus=seen.gpus)))


@cache
def _consistent(base: Stack) -> list[Stack]:
    """The known builds of torch that `create` supports and that no rule objects to."""
    builds = {(torch[:2], cuda) for torch, cuda in pytorch_channel_builds()}
    builds |= set(conda_forge_builds(windows=base.windows))
    stacks = (replace(base, torch=torch, cuda=cuda, torch_cuda=cuda) for torch, cuda in builds)
    return [stack for stack in stacks if not judge(stack)]
