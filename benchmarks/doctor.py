"""How long `provision doctor` takes beside `python -c "import torch"`. The target is twice as long at most.

    python benchmarks/doctor.py [PYTHON] [--rounds N]

PYTHON is one whose set-up is healthy, best with many extensions; the default is the active one.
"""

import argparse
import statistics
import sys

from common import PROVISION, timed

from provisioner.machine.python import find_python

TARGET = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", nargs="?")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    python = str(find_python(arguments.python))
    commands = ([python, "-c", "import torch"], [*PROVISION, "doctor", "--python", python])
    # The two alternate, so that other load falls on both. The first round only warms the disk cache.
    rounds = [[timed(command)[0] for command in commands] for _ in range(arguments.rounds + 1)][1:]
    baseline, doctor = map(statistics.median, zip(*rounds, strict=True))
    ratio = doctor / baseline
    print(f"import torch {baseline:.2f} s, doctor {doctor:.2f} s: {ratio:.2f} times (target {TARGET})")
    sys.exit(ratio > TARGET)


if __name__ == "__main__":
    main()
