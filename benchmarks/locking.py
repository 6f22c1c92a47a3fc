"""Locking a repository's old pins, against one `pixi lock` of the manifest that results.

    python benchmarks/locking.py CLONE... [--gpu "RTX 5090"]

Each CLONE is copied twice: once to fill the caches, and once to be timed. The time is that of the whole
`create --no-install`. It consents to every place that the repository names.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import PROVISION, timed, verdict


def create(clone: str, copy: Path, gpu: str) -> tuple[float, list[str]]:
    """The seconds that it took, and each `pixi lock` that it ran."""
    shutil.copytree(clone, copy, symlinks=True)
    command = [*PROVISION, "create", "--port", "--gpu", gpu, "--no-install", "--yes", "-v"]
    start = time.perf_counter()
    done = subprocess.run(command, cwd=copy, capture_output=True, text=True, check=True)
    return time.perf_counter() - start, [line for line in done.stderr.splitlines() if " lock --manifest-path" in line]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clones", nargs="+")
    parser.add_argument("--gpu", default="RTX 5090")
    arguments = parser.parse_args()
    met = []
    for clone in arguments.clones:
        with tempfile.TemporaryDirectory() as folder:
            create(clone, Path(folder, "first"), arguments.gpu)
            ours, runs = create(clone, project := Path(folder, "second"), arguments.gpu)
            (project / "pixi.lock").unlink()
            plain, _ = timed([runs[0].split()[1], "lock", "--no-install"], project)
        print(f"{Path(clone).name}: provision {ours:.1f} s, pixi lock {plain:.1f} s")
        met += [verdict("runs of pixi", len(runs), 3), verdict("time / pixi's", ours / plain, 3)]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
