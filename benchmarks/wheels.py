"""Choosing a stack on torch's wheels, against pixi locking the same pins.

Usage: python benchmarks/wheels.py [--cuda 13.0]

Nothing is installed. One run fills the metadata caches first.
"""

import argparse
import os
import resource
import sys
import tempfile
from pathlib import Path

from commands import medians
from common import PROVISION, timed, verdict

from provisioner.pixi.runner import get_pixi
from provisioner.project.project import project_in


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", default="13.0")
    cuda = parser.parse_args().cuda
    create = [*PROVISION, "create", "--cuda", cuda, "--gpu", "8.6", "--torch-from", "wheels", "--with", "torchvision"]
    os.environ["CONDA_OVERRIDE_CUDA"] = cuda

    with tempfile.TemporaryDirectory() as scratch:
        empty, locked = Path(scratch, "empty"), Path(scratch, "locked")
        timed([*create, "--dry-run", empty])
        # Measured before pixi has run, since this is the peak of all children.
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000
        timed([*create, "--no-install", locked])
        pixi = get_pixi(project_in(locked).manifest).program

        def lock() -> float:
            (locked / "pixi.lock").unlink()
            return timed([pixi, "lock", "--no-install"], locked)[0]

        dry, locking = medians(lambda: timed([*create, "--dry-run", empty])[0], lock, 7)
    print(f"create --dry-run {dry:.2f} s, pixi lock {locking:.2f} s")
    met = [verdict("create --dry-run, peak MB", peak, 500), verdict("create --dry-run / pixi lock", dry / locking, 2)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
