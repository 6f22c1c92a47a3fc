"""List what changed between two locks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from provisioner.portable.plan import Plan
from provisioner.project.generated import plan_for
from provisioner.project.locked import Locked
from provisioner.resolve.search import Resolution
from provisioner.rules.packages import CARRIED, Package
from provisioner.rules.requirement_syntax import name_in

# A built extension is tied to these.
_BUILT_AGAINST = ("pytorch", "libtorch", "python", "cuda-version", "cuda-cudart", "cudnn")
_STACK = ("pytorch", "ccache", *CARRIED)


@dataclass(frozen=True, kw_only=True)
class Move:
    platform: str
    name: str
    old: str
    new: str
    needs_rebuild: bool = False


def lock_moves(old: Locked, new: Locked) -> list[Move]:
    moves = []
    for platform in dict.fromkeys([*old.plans, *new.plans]):
        moves += plan_moves(platform, old.plans.get(platform), new.plans.get(platform))
        if platform in old.plans and platform in new.plans:
            moves += package_moves(platform, old.lock.packages.get(platform, {}), new.lock.packages[platform])
            moves += wheel_moves(platform, old.wheel_versions(platform), new.wheel_versions(platform))
    return moves


def pinned_moves(old: Locked, resolution: Resolution) -> list[Move]:
    """List the packages that a new request adds, drops or forces to move. Only a lock can tell what else moves."""
    moves = []
    for platform, choice in resolution.choices.items():
        before, wheels = old.lock.packages.get(platform, {}), old.wheel_versions(platform)
        new_plan = plan_for(choice.stack, system_toolkit=resolution.toolkit == "system", ccache=False)
        unmet = [
            spec.name
            for spec in (*choice.pins, *choice.asked)
            if spec.name not in before or not spec.is_met_by(before[spec.name])
        ]
        changed = {*unmet, *(_with_dependencies(unmet, choice.packages) - set(before))}
        changed |= {spec.name for spec in old.manifest.our_specs(platform) if spec.name in _STACK} - set(
            choice.packages
        )
        moves += plan_moves(platform, old.plans.get(platform), new_plan)
        moves += package_moves(
            platform,
            {name: before[name] for name in changed if name in before},
            {name: choice.packages[name] for name in changed if name in choice.packages},
        )
        pinned = {pin.name: pin.version.removeprefix("==") for pin in choice.wheels if pin.version.startswith("==")}
        locked = {name: wheels[name] for name in (*pinned, "torch") if name in wheels}
        moves += wheel_moves(platform, locked, pinned)
    return moves


def _with_dependencies(names: Sequence[str], packages: Mapping[str, Package]) -> set[str]:
    found, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) in packages and name not in found:
            found.add(name)
            pending += map(name_in, packages[name].depends)
    return found


def package_moves(platform: str, old: Mapping[str, Package], new: Mapping[str, Package]) -> list[Move]:
    moves = []
    for name in sorted({*old, *new}):
        before, after = old.get(name), new.get(name)
        if (before and before.url) != (after and after.url):
            same_version = bool(before and after and before.version == after.version)
            texts = [
                "" if not package else f"{package.version} {package.build}" if same_version else package.version
                for package in (before, after)
            ]
            if before and after and texts[0] == texts[1]:
                texts = [f"{package.version} from {package.channel}" for package in (before, after)]
            tied = bool(before and after and name in _BUILT_AGAINST and _binary_changed(before, after))
            moves.append(Move(platform=platform, name=name, old=texts[0], new=texts[1], needs_rebuild=tied))
    return moves


def wheel_moves(platform: str, old: Mapping[str, str], new: Mapping[str, str]) -> list[Move]:
    """Compare two sets of PyPI packages, each given as versions by name."""
    return [
        Move(
            platform=platform,
            name=f"{name} (PyPI)",
            old=old.get(name, ""),
            new=new.get(name, ""),
            needs_rebuild=name == "torch",
        )
        for name in sorted({*old, *new})
        if old.get(name) != new.get(name)
    ]


def plan_moves(platform: str, old: Plan | None, new: Plan | None) -> list[Move]:
    """List the changes of CUDA, GPUs and MSVC, which no package shows."""

    def parts(plan: Plan | None) -> dict[str, str]:
        if not plan:
            return {}
        toolsets = f"{plan.msvc_min} to {plan.msvc_max}" if plan.msvc_min else ""
        toolkit = f"{plan.cuda}, installed" if plan.toolkit == "system" else plan.cuda
        return {"CUDA": toolkit, "GPUs": ", ".join(plan.architectures), "MSVC": toolsets}

    before, after = parts(old), parts(new)
    return [
        Move(
            platform=platform,
            name=name,
            old=before.get(name, ""),
            new=after.get(name, ""),
            needs_rebuild=bool(old and new),
        )
        for name in ("CUDA", "GPUs", "MSVC")
        if before.get(name, "") != after.get(name, "")
    ]


def _binary_changed(before: Package, after: Package) -> bool:
    """Return whether a change breaks built extensions. Python and cuDNN stay compatible within a series."""
    digits = {"python": 2, "cudnn": 1}.get(before.name)
    return not digits or before.numbers[:digits] != after.numbers[:digits]
