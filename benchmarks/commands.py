"""provision's commands, each against the pixi command or the build that does the same work.

Usage: python benchmarks/commands.py [--cuda 12.9] [--no-jit]

It makes a real stack twice in a temporary folder, after one run that fills the caches.
"""

import argparse
import os
import resource
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from common import PROVISION, jit_baseline, timed, verdict

from provisioner.install.installed import installed_prefix, python_in
from provisioner.pixi.runner import get_pixi
from provisioner.project.project import project_in


def medians(one: Callable[[], float], other: Callable[[], float], runs: int) -> tuple[float, float]:
    """The two take turns, so that a busy moment costs both."""
    pairs = [(one(), other()) for _ in range(runs)]
    return statistics.median(each[0] for each in pairs), statistics.median(each[1] for each in pairs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", default="12.9")
    parser.add_argument("--no-jit", action="store_true", help="leave out the comparison that takes minutes")
    options = parser.parse_args()
    create = [*PROVISION, "create", "--cuda", options.cuda, "--gpu", "8.6"]
    os.environ["CONDA_OVERRIDE_CUDA"] = options.cuda
    met = []

    with tempfile.TemporaryDirectory() as scratch:
        empty, ours, plain = (Path(scratch, name) for name in ("empty", "ours", "plain"))
        timed([*create, "--dry-run", empty])
        # Measured before any larger child has run, since this is the peak of them all.
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000
        met.append(verdict("create --dry-run, peak MB", peak, 500))

        timed([*create, "--no-verify", ours])
        pixi = str(get_pixi(project_in(ours).manifest).program)
        shutil.copytree(ours, plain, ignore=shutil.ignore_patterns(".pixi"))

        def lock() -> float:
            (plain / "pixi.lock").unlink()
            return timed([pixi, "lock"], plain)[0]

        dry, locking = medians(lambda: timed([*create, "--dry-run", empty])[0], lock, 7)
        print(f"create --dry-run {dry:.2f} s, pixi lock {locking:.2f} s")
        met.append(verdict("create --dry-run / pixi lock", dry / locking, 2))

        shutil.rmtree(ours)
        (plain / "pixi.lock").unlink()
        creating, installing = timed([*create, ours])[0], timed([pixi, "install"], plain)[0]
        print(f"create {creating:.1f} s, pixi install {installing:.1f} s")

        for words, theirs, most in (
            (["install"], ["install", "--locked"], 1),
            (["run", "true"], ["run", "true"], 0.15),
        ):
            mine, base = medians(
                lambda words=words: timed([*PROVISION, *words], ours)[0],
                lambda theirs=theirs: timed([pixi, *theirs], ours)[0],
                11,
            )
            print(f"provision {' '.join(words)} {mine:.3f} s, pixi {' '.join(theirs)} {base:.3f} s: {mine / base:.2f}x")
            met.append(verdict("seconds more", mine - base, most))

        # The second environment has never been activated, so it has no hook.
        hooked, bare = (python_in(installed_prefix(project_in(each))) for each in (ours, plain))
        start, bare_start = medians(lambda: timed([hooked, "-c", ""])[0], lambda: timed([bare, "-c", ""])[0], 101)
        print(f"Python starts in {start * 1000:.1f} ms with the editors' hook, {bare_start * 1000:.1f} ms without")

        if not options.no_jit:
            jit = jit_baseline(ours)
            print(f"JIT build {jit:.1f} s")
            met.append(verdict("(create - pixi install) / JIT build", (creating - installing) / jit, 0.2))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
