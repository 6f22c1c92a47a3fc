"""The memory and cores that a build may use."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from provisioner.machine.programs import text_of
from provisioner.rules.jobs import Room


def measure_room(root: Path = Path("/")) -> Room:
    """Return this machine's free memory and cores, within the limits of a container or a batch job."""
    memory = [psutil.virtual_memory().available]
    cores = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _control_groups(root):
        if limit := _read_numbers(group / "memory.max") or _read_numbers(group / "memory.limit_in_bytes"):
            used = _read_numbers(group / "memory.current") or _read_numbers(group / "memory.usage_in_bytes")
            # The kernel counts cached files as used, but gives them up on demand.
            stat = text_of(group / "memory.stat")
            cached = re.findall(r"(?m)^total_(?:in)?active_file ([0-9]+)", stat)
            cached = cached or re.findall(r"(?m)^(?:in)?active_file ([0-9]+)", stat)
            memory.append(max(0, limit[0] - max(0, sum(used) - sum(map(int, cached)))))
        share = _read_numbers(group / "cpu.max") or _read_numbers(
            group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"
        )
        if len(share) == 2 and all(share):
            cores.append(-(-share[0] // share[1]))
    return Room(memory=min(memory), cores=min(cores))


def _control_groups(root: Path) -> Iterator[Path]:
    """Yield this process's groups, of cgroup v1 or v2, and all above them: a limit on any of them binds."""
    for controllers, path in re.findall(r"(?m)^[0-9]+:([^:\n]*):/(.*)$", text_of(root / "proc/self/cgroup")):
        if not controllers or {"cpu", "memory"} & set(controllers.split(",")):
            yield from (root / "sys/fs/cgroup" / controllers / group for group in (Path(path), *Path(path).parents))


def _read_numbers(*files: Path) -> list[int]:
    """Return the numbers in the files. "max" and -1 both mean no limit, and are left out."""
    return [int(word) for file in files for word in text_of(file).split() if word.isdecimal()]
