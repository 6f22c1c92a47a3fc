"""Read a GPU's name, and find the architectures that nvcc and torch can compile for it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache

from provisioner.findings import Finding
from provisioner.rules.stack import Gpu, Stack
from provisioner.rules.tables import Row, rows, severity, span, table
from provisioner.rules.versions import Span, Version, dotted, undotted, version

INTEGRATED = frozenset({(5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0)})
"""Jetson and other integrated GPUs, which run only code built for exactly them."""
_GPU_CAUSES = ("nvcc-too-old-for-gpu", "nvcc-dropped-arch", "torch-too-old-for-gpu", "binary-missing-gpu-arch")
_CAPABILITY = re.compile(r"(?:sm|compute|cc)?[_ -]?(?:([0-9]{1,2})[.,]([0-9])|([0-9]{2,3}))([af]?)(\+ptx)?")


@dataclass(frozen=True, order=True)
class Architecture:
    capability: Version
    specific: bool = False
    """The "a" of 9.0a: the code, its PTX too, runs on this capability alone."""
    ptx: bool = False

    @classmethod
    def parse(cls, text: str) -> "Architecture":
        """Read torch's spelling, such as 8.6 or 9.0a+PTX. Raise ValueError for any other, in torch's words."""
        match = re.fullmatch(r"([1-9][0-9]?)\.([0-9])(a)?(\+PTX)?", text)
        if not match:
            raise ValueError(f"Unknown CUDA arch ({text}) or GPU not supported")
        return cls((int(match[1]), int(match[2])), specific=bool(match[3]), ptx=bool(match[4]))

    def __str__(self) -> str:
        return dotted(self.capability) + ("a" if self.specific else "") + ("+PTX" if self.ptx else "")

    def has_code_for(self, gpu: Gpu) -> bool:
        """Tell whether the GPU runs its machine code."""
        if self.specific or INTEGRATED & {self.capability, gpu.capability}:
            return self.capability == gpu.capability
        return self.capability[0] == gpu.capability[0] and self.capability <= gpu.capability

    def serves(self, gpu: Gpu) -> bool:
        """Tell whether it gives the GPU machine code, or PTX for its driver to compile."""
        return self.has_code_for(gpu) or (self.ptx and not self.specific and self.capability <= gpu.capability)

    @property
    def nvcc_flags(self) -> list[str]:
        number = "".join(map(str, self.capability)) + ("a" if self.specific else "")
        kinds = ("sm", "compute") if self.ptx else ("sm",)
        return [f"-gencode=arch=compute_{number},code={kind}_{number}" for kind in kinds]


def concerns_gpu(finding: Finding) -> bool:
    """Tell whether a finding says that a stack serves a GPU badly, or not at all."""
    return finding.cause in _GPU_CAUSES


@cache
def known_capabilities() -> tuple[Version, ...]:
    return tuple(sorted(version(text) for row in table("cuda")["architecture"] for text in row["capabilities"]))


def cudas_for(capability: Version) -> Span | None:
    """Return the CUDA releases whose nvcc targets this capability."""
    row = _architecture_row(capability)
    return span(row["cuda"]) if row else None


def nvcc_accepts(stack: Stack, capability: Version) -> bool:
    if stack.nvcc_limits.architectures:
        return capability in stack.nvcc_limits.architectures
    cudas = cudas_for(capability)
    return cudas is None or stack.cuda in cudas


def torch_accepts(stack: Stack, capability: Version) -> bool:
    """Tell whether cpp_extension takes the capability in TORCH_CUDA_ARCH_LIST."""
    if not stack.torch or (stack.torch[:2] > version(table("torch")["newest"]) and not _architecture_row(capability)):
        return True
    return any(dotted(capability) in row["capabilities"] for row in rows("torch", "accepted", torch=stack.torch))


def target(stack: Stack, gpu: Gpu) -> Version | None:
    """Return the best capability to compile for that nvcc and torch both accept and that the GPU runs."""
    specific = _asks_specific(gpu)
    running = [
        built for built in {gpu.capability, *known_capabilities()} if Architecture(built, specific).has_code_for(gpu)
    ]
    return max((built for built in running if nvcc_accepts(stack, built) and torch_accepts(stack, built)), default=None)


def architecture_list(stack: Stack) -> list[Version]:
    return sorted({capability for gpu in stack.gpus if (capability := target(stack, gpu))})


def architecture_entries(stack: Stack) -> list[str]:
    """Return the list as TORCH_CUDA_ARCH_LIST spells it, with the suffixes that were asked for."""
    entries = {Architecture.parse(dotted(best) + gpu.suffix) for gpu in stack.gpus if (best := target(stack, gpu))}
    # An entry with PTX has the machine code too.
    return [str(entry) for entry in sorted(entries) if entry.ptx or replace(entry, ptx=True) not in entries]


def default_gpus(stack: Stack) -> tuple[Gpu, ...]:
    """Return the common GPUs that this nvcc and torch serve, for when none is named or present."""
    common = (Gpu(capability=version(text)) for text in table("gpus")["default"])
    return tuple(gpu for gpu in common if target(stack, gpu))


def covered(gpu: Gpu, architectures: Iterable[Version]) -> bool:
    return any(Architecture(capability).has_code_for(gpu) for capability in architectures)


def toolchain_targets_gpus(stack: Stack) -> Iterator[Finding]:
    for gpu in stack.gpus:
        capability, row = gpu.capability, _architecture_row(gpu.capability)
        best = target(stack, gpu)
        facts = f"{gpu.name} is compute capability {dotted(capability)}, which" if gpu.name else str(gpu)
        instead = f"; code for {dotted(best)} runs on it" if best else ""
        if not nvcc_accepts(stack, capability):
            listed = stack.nvcc_limits.architectures
            cudas = span(row["cuda"]) if row else Span()
            dropped = capability < min(listed) if listed else cudas.above(stack.cuda)
            needs = Span(high=cudas.high) if dropped else Span(low=cudas.low)
            wanted = f"CUDA {needs}" if needs != Span() else "another CUDA"
            yield Finding(
                cause="nvcc-dropped-arch" if dropped else "nvcc-too-old-for-gpu",
                severity=severity(best or (not listed and row and row.get("guessed"))),
                summary=f"nvcc {dotted(stack.cuda[:2])} cannot compile for {gpu}",
                evidence=f"{facts} needs {wanted}{instead}",
                fix=f"use {wanted}" + (f", or set TORCH_CUDA_ARCH_LIST={dotted(best)}" if best else ""),
            )
        elif not torch_accepts(stack, capability):
            firsts = [
                span(accepted["torch"]).low
                for accepted in table("torch")["accepted"]
                if dotted(capability) in accepted["capabilities"]
            ]
            wanted = f"torch {Span(firsts[0])}" if firsts and firsts[0] > stack.torch else "another torch"
            yield Finding(
                cause="torch-too-old-for-gpu",
                severity=severity(best),
                summary=f"torch {dotted(stack.torch[:2])} cannot build extensions for {gpu}",
                evidence=f"{facts} needs {wanted}{instead}",
                fix=f"use {wanted}" + (f", or set TORCH_CUDA_ARCH_LIST={dotted(best)}" if best else ""),
            )
        elif _asks_specific(gpu):
            yield from _check_specific_code(stack, gpu)


def _check_specific_code(stack: Stack, gpu: Gpu) -> Iterator[Finding]:
    """Check that CUDA and torch know 9.0a, which came later than 9.0.

    Other capabilities had their "a" from the start.
    """
    for row in rows("cuda", "specific", capability=gpu.capability):
        parts = (("CUDA", stack.cuda, "nvcc-too-old-for-gpu"), ("torch", stack.torch, "torch-too-old-for-gpu"))
        for name, found, cause in parts:
            if (needed := span(row[name.lower()])).below(found):
                yield Finding(
                    cause=cause,
                    summary=f"{name} {dotted(found[:2])} cannot compile for {gpu}",
                    evidence=f"{gpu.entry} needs {name} {needed}",
                    fix=f"use {name} {needed}, or plain {dotted(gpu.capability)}",
                )


def _asks_specific(gpu: Gpu) -> bool:
    return gpu.suffix.startswith("a")


def torch_runs_on_gpus(stack: Stack) -> Iterator[Finding]:
    built, ptx = _torch_kernels(stack)
    for gpu in stack.gpus:
        if not built and stack.platform == "linux-aarch64" and gpu.capability in INTEGRATED:
            yield from _check_jetson_build(stack, gpu)
        elif built and not covered(gpu, built):
            too_new = gpu.capability > max(built)
            jit = ptx and gpu.capability > min(built)
            yield Finding(
                cause="torch-too-old-for-gpu" if too_new else "binary-missing-gpu-arch",
                severity=severity(jit),
                summary=f"this build of torch has no kernels for {gpu}",
                evidence=f"it is built for {', '.join(map(dotted, built))}"
                + ("; the driver has to compile its PTX, so the first run is slow" if jit else ""),
                fix=f"use a torch built with {'a newer' if too_new else 'an older'} CUDA",
            )


def _check_jetson_build(stack: Stack, gpu: Gpu) -> Iterator[Finding]:
    if not (stack.torch_origin and stack.torch_cuda) or stack.arm_variant == "tegra":
        return
    for row in rows("torch", "jetson", capability=gpu.capability, cuda=stack.torch_cuda)[:1]:
        yield Finding(
            cause="binary-missing-gpu-arch",
            severity=severity(row.get("guessed")),
            summary=f"this build of torch {'may have' if row.get('guessed') else 'has'} no kernels for {gpu}",
            evidence=row["evidence"],
            fix=row["fix"],
        )


def _torch_kernels(stack: Stack) -> tuple[list[Version], bool]:
    """Return the capabilities that torch's own kernels are built for, and whether it has PTX as well."""
    forge = stack.torch_origin == "conda-forge"
    if stack.torch_architectures:
        return sorted(stack.torch_architectures), forge
    if stack.torch_origin and stack.platform != "linux-aarch64":
        for row in rows("torch", "built", cuda=stack.torch_cuda, torch=stack.torch):
            if row.get("conda_forge", False) == forge:
                return [version(text) for text in row["capabilities"]], row.get("ptx", False)
    return [], False


def _architecture_row(capability: Version) -> Row | None:
    return next((row for row in table("cuda")["architecture"] if dotted(capability) in row["capabilities"]), None)


def parse_gpu(text: str) -> Gpu:
    """Read "8.6", "sm_86", "86", "9.0a", "12.0+PTX" or "NVIDIA GeForce RTX 3090". Raises ValueError with the reason."""
    name = " ".join(text.split())
    if match := _CAPABILITY.fullmatch(name.lower()):
        capability = undotted(match[3]) if match[3] else (int(match[1]), int(match[2]))
        known = known_capabilities()
        # A capability newer than the tables may be real, if it is plainly written as one.
        if capability in known or (capability > known[-1] and not name.isdigit()):
            return Gpu(capability=capability, suffix=_parse_suffix(capability, match[4], ptx=bool(match[5])))
    words = " ".join(re.findall(r"[a-z]+|[0-9]+", name.lower()))
    words = re.sub(r"^((nvidia|geforce|tesla) ?)+", "", re.sub(r"^((?:nvidia )?rtx)(a|pro)\b", r"\1 \2", words))
    for pattern, text in table("gpus")["card"]:
        if re.match(rf"({pattern})\b", words):
            return Gpu(capability=version(text), name=name)
    for pattern, why in table("gpus")["ambiguous"]:
        if re.match(rf"({pattern})\b", words):
            raise ValueError(why)
    raise ValueError("it is neither a known card nor a compute capability")


def _parse_suffix(capability: Version, letter: str, *, ptx: bool) -> str:
    if letter == "f":
        raise ValueError(f"torch takes no architecture that ends in f; name {dotted(capability)}")
    if letter and capability < (9, 0):
        raise ValueError(f"only 9.0 and newer have a form that ends in a; name {dotted(capability)}")
    return f"{letter}+PTX" if ptx else letter
