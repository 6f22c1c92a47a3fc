"""How many compilers may run at once."""

import re
from dataclasses import dataclass

from provisioner.errors import BadInput
from provisioner.findings import Finding

BYTES_PER_JOB = 4_000_000_000
"""What nvcc takes for a large file that includes torch/extension.h."""


@dataclass(frozen=True, kw_only=True)
class Room:
    memory: int
    """Bytes that the build may use."""
    cores: int

    @property
    def memory_jobs(self) -> int:
        return max(1, self.memory // BYTES_PER_JOB)


def choose_jobs(room: Room, flag: int | None, variable: str) -> tuple[int, list[Finding]]:
    """Choose how many compilers run at once. --jobs, or else MAX_JOBS, stands even where it looks too high."""
    variable = variable.strip()
    if flag is None and not variable:
        return min(room.cores, room.memory_jobs), []
    if flag is None and not re.fullmatch(r"0?[1-9][0-9]{0,5}", variable):
        raise BadInput(f"MAX_JOBS is {variable!r}, which is not a number of jobs", fix="unset it, or give --jobs N")
    jobs = flag or int(variable)
    if jobs <= room.memory_jobs:
        return jobs, []
    warning = Finding(
        cause="out-of-memory",
        severity="warning",
        summary=f"{jobs} jobs may need more than the {room.memory / 1e9:.1f} GB of memory that is free",
        evidence=f"one nvcc can take {BYTES_PER_JOB / 1e9:.0f} GB",
        fix=f"provision build --jobs {room.memory_jobs}",
    )
    return jobs, [warning]
