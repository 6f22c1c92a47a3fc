"""provision fix --python: find what is broken in a Python, show the plan, and mend it or change nothing."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from provisioner.checks.python import torch_findings, torch_to_install
from provisioner.errors import BadInput, CheckFailed, MachineLacks
from provisioner.extensions.undo import Checkpoint, undoing_on_failure
from provisioner.findings import Finding, errors
from provisioner.machine.gpus import probe_driver
from provisioner.machine.python import find_python, read_python
from provisioner.portable.activation import system
from provisioner.repairs import InstallTorch, RecordedRepair
from provisioner.resolve.request import parse_gpus
from provisioner.rules.cuda import driver_runs_cuda
from provisioner.rules.stack import COMPANIONS
from provisioner.rules.versions import dotted
from provisioner.sources.client import IndexClient
from provisioner.state import exclusive
from provisioner.toolchain.needs import cannot_change
from provisioner.workflows.build import BuildRequest, logs_of
from provisioner.workflows.context import Context
from provisioner.workflows.examining import Examined, examine
from provisioner.workflows.indexes import python_indexes
from provisioner.workflows.python_advice import findings_of
from provisioner.workflows.python_diagnosis import PythonDiagnosis
from provisioner.workflows.python_repairs import Mender
from provisioner.workflows.repairing import MOST_ROUNDS
from provisioner.workflows.toolchain import served_gpus

log = logging.getLogger(__name__)

_EARLIER = "a broken package was written for it, and has no release that works with the present torch"


def fix_python(request: BuildRequest, entry_points: Sequence[str], context: Context) -> list[RecordedRepair]:
    """Return the repairs that were made. Raise if anything is still broken."""
    assert request.python is not None
    root, targets = _parse_entry_points(entry_points)
    executable = find_python(request.python)
    with exclusive(executable):
        return _Fix(executable=executable, root=root, targets=targets, request=request, context=context).run()


def _parse_entry_points(texts: Sequence[str]) -> tuple[Path, list[str]]:
    """Return the folder to start from, and the scripts and modules."""
    scripts = {text: Path(os.path.abspath(text)) for text in texts if text.lower().endswith(".py")}
    for text in texts:
        if text in scripts and not scripts[text].is_file():
            raise BadInput(f"--entry {text} does not exist")
        if text not in scripts and not re.fullmatch(r"[^\W\d]\w*(?:\.\w+)*", text):
            raise BadInput(f"--entry {text} is neither a Python script nor a module's name")
    outside = [path.parent for path in scripts.values() if not path.is_relative_to(Path.cwd())]
    root = Path(os.path.commonpath([path.parent for path in scripts.values()])) if outside else Path.cwd()
    return root, [
        scripts[text].relative_to(root).as_posix() if text in scripts else text for text in dict.fromkeys(texts)
    ]


@dataclass(kw_only=True)
class _Fix:
    executable: Path
    root: Path
    targets: Sequence[str]
    request: BuildRequest
    context: Context
    made: list[RecordedRepair] = field(default_factory=list)
    searched: set[tuple[str, str]] = field(default_factory=set)

    def run(self) -> list[RecordedRepair]:
        first = self._diagnose()
        before, (faults, torch) = first.examined, self._torch_faults(first.examined)
        repairs = list(first.repairs()) if not faults else self._following(first, torch)
        if not (faults or repairs) and "torch" in before.broken:
            faults = findings_of(first)[:1]
            torch = torch_to_install(before.python, before.stack, before.stack.torch[:2])
        is_torchs_fault = bool(torch)
        if not (faults or repairs) and (torch := first.earlier_torch()):
            faults, repairs = findings_of(first)[:1], self._following(first, torch)
        plan = [*([_as_repair(torch, faults[0].summary if is_torchs_fault else _EARLIER)] if torch else []), *repairs]
        if not plan or (faults and not torch):
            return self._conclude(first, faults)
        self.context.reporter.proposed(plan)
        if self.context.dry_run or not self._is_agreed(torch, repairs):
            advice = self.request.command(*["--yes"] * (not self.context.yes)).replace(" --dry-run", "")
            raise CheckFailed.of([each.with_fix(advice) for each in (faults or findings_of(first))])
        if refusals := list(cannot_change(before.python)):
            raise MachineLacks.of(refusals)
        try:
            with undoing_on_failure(Path(before.python.site)) as checkpoint:
                last = self._mend(first, checkpoint, torch, repairs)
                self._require_gain(before, last, replaced_torch=is_torchs_fault)
        except BaseException:
            log.warning("every change was undone, so %s is as it was", self.executable)
            self.context.reporter.repaired([])
            raise
        return self._conclude(last, [])

    def _mend(
        self, now: PythonDiagnosis, checkpoint: Checkpoint, torch: InstallTorch | None, repairs: list[RecordedRepair]
    ) -> PythonDiagnosis:
        mender, before = partial(Mender, checkpoint=checkpoint, request=self.request), now.examined
        for _ in range(MOST_ROUNDS):
            if torch:
                on_pytorch = bool(torch.index)
                mender(diagnosis=now).install_torch(torch.version, torch.cuda, torch.names, on_pytorch=on_pytorch)
            else:
                mender(diagnosis=now).make(repairs)
            self.made += [_as_repair(torch)] if torch else repairs
            now = self._diagnose()
            repairs = list(now.repairs())
            # After a gain, an earlier torch that did not help could not be undone alone.
            may_go_back = not now.examined.gains_on(before) and all(each.action != "install" for each in self.made)
            torch = now.earlier_torch() if may_go_back and not repairs else None
            if not (torch or repairs):
                break
            self.context.reporter.proposed([_as_repair(torch, _EARLIER)] if torch else repairs)
            if torch and not self._is_agreed(torch, []):
                break
        return now

    def _require_gain(self, before: Examined, last: PythonDiagnosis, *, replaced_torch: bool) -> None:
        """Raise, and so undo everything, unless something was mended and nothing that worked is broken."""
        after = last.examined
        if faults := self._torch_faults(after)[0]:
            raise CheckFailed.of([each.with_fix("") for each in faults])
        worse = after.broken.keys() - before.broken.keys()
        if worse or "torch" in after.broken or not (replaced_torch or after.gains_on(before)):
            raise CheckFailed.of(sorted(findings_of(last), key=lambda each: each.summary.split()[0] not in worse))

    def _conclude(self, last: PythonDiagnosis, faults: Sequence[Finding]) -> list[RecordedRepair]:
        examined, reporter = last.examined, self.context.reporter
        reporter.repaired(self.made)
        reporter.probed(
            [each for each in examined.probed.verdicts if each.path in self.targets or each.status == "unchecked"]
        )
        if found := [*faults] or findings_of(last):
            raise CheckFailed.of(found)
        return self.made

    def _following(self, first: PythonDiagnosis, torch: InstallTorch | None) -> list[RecordedRepair]:
        """Foresee the rebuilds that another torch brings with it."""
        linked = (
            each
            for each in first.examined.extensions.values()
            if each.name not in COMPANIONS and any(binary.torch_symbols for binary in each.binaries.values())
        )
        why = "if it does not fit the new torch"
        return [first.rebuild(each, why) or _cannot_follow(each.name) for each in linked] if torch else []

    def _is_agreed(self, torch: InstallTorch | None, repairs: Sequence[RecordedRepair]) -> bool:
        context = self.context
        if torch and not (
            context.yes or context.reporter.confirm(f"Install {_as_repair(torch).target}? That is several GB.")
        ):
            return False
        context.consent.recall([torch.index] if torch and torch.index else [])
        return context.yes or not repairs or context.reporter.confirm("Make these repairs, and any that follow?")

    def _torch_faults(self, examined: Examined) -> tuple[list[Finding], InstallTorch | None]:
        python, driver = examined.python, probe_driver()
        stack = replace(examined.stack, driver=driver.version, driver_cuda=driver.cuda)
        faults = errors([*torch_findings(python, stack.gpus, driver, must_compile=False), *driver_runs_cuda(stack)])
        is_amds = python.torch and python.torch.rocm and not stack.gpus
        return faults, torch_to_install(python, stack) if faults and not is_amds else None

    def _diagnose(self) -> PythonDiagnosis:
        python = read_python(self.executable, system.leave(os.environ))
        if python.environ.get("PROVISION_PREFIX") == os.path.realpath(python.prefix):
            raise BadInput(f"{self.executable} is a project's, and its lock decides what it has", fix="provision fix")
        log.info("examining %s", self.executable)
        stack = replace(python.stack, gpus=parse_gpus(self.request.gpus) or served_gpus(python))
        examined = examine(python, stack, self.targets, self.root, logs_of(self.executable) / "probe.log")
        prefix = Path(python.prefix)
        return PythonDiagnosis(
            probed=examined.probed,
            examined=examined,
            client=IndexClient(partial(python_indexes, prefix, []), offline=self.context.offline, prefix=prefix),
            context=self.context,
            tried={each.key for each in self.made},
            searched=self.searched,
        )


def _as_repair(torch: InstallTorch, reason: str = "") -> RecordedRepair:
    beside = f", with {' and '.join(torch.names[1:])}" if torch.names[1:] else ""
    target = f"torch {dotted(torch.version)} for CUDA {dotted(torch.cuda)}{beside}"
    why = [reason, f"from {torch.index}" if torch.index else ""]
    return RecordedRepair(action="install", target=target, why="; ".join(filter(None, why)))


def _cannot_follow(name: str) -> RecordedRepair:
    why = "its sources are not known, so if it does not fit the new torch, everything is undone"
    return RecordedRepair(action="rebuild", target=name, why=why)
