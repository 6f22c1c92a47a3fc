"""A first `provision build` against pip's build of the same sources, in the same environment.

    python benchmarks/first_build.py PROJECT FOLDER...

PROJECT is a folder made by `provision create`, and each FOLDER is an extension. Both builds start from a fresh copy,
with the same job count. pip has no compiler cache, and provision an empty one and an empty store. The device code of
the two results is compared too.
"""

import argparse
import os
import resource
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

from common import PROVISION, timed, verdict


def build(command: list[str | Path], source: Path, project: Path, scratch: Path) -> tuple[float, float, list[str]]:
    """The seconds, the processor seconds and the machine code. `command` takes a wheel folder and a source folder."""
    copy, out = shutil.copytree(source, scratch / "source", symlinks=True), scratch / "out"
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    seconds = timed([*command, out, copy], project)[0]
    processor = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    with zipfile.ZipFile(next(out.glob("*.whl"))) as wheel:
        wheel.extractall(out)
    listings = [timed([*PROVISION, "run", "cuobjdump", "-sass", path], project)[1] for path in out.rglob("*.so")]
    shutil.rmtree(copy)
    shutil.rmtree(out)
    return seconds, processor, sorted(line for text in listings for line in text.splitlines() if "/* 0x" in line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("project", type=Path)
    parser.add_argument("folders", type=Path, nargs="+")
    arguments = parser.parse_args()
    pip = ["run", "python", "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "--wheel-dir"]
    met = True
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ.update(CCACHE_DIR=str(scratch / "ccache"), PROVISION_WHEELS=str(scratch / "store"))
        os.environ.setdefault("MAX_JOBS", str(os.cpu_count()))
        for source in arguments.folders:
            os.environ["PROVISION_CCACHE"] = "0"
            plain = build([*PROVISION, *pip], source, arguments.project, scratch)
            os.environ["PROVISION_CCACHE"] = "1"
            ours = build([*PROVISION, "wheel", "--out"], source, arguments.project, scratch)
            print(f"{source.name}: pip {plain[0]:.0f} s, provision {ours[0]:.0f} s")
            print(f"processor time: pip {plain[1]:.0f} s, provision {ours[1]:.0f} s, {ours[1] / plain[1]:.2f} times")
            same = bool(ours[2]) and ours[2] == plain[2]
            print(f"device code: {'the same' if same else 'DIFFERENT'}, {len(ours[2])} lines")
            met &= verdict("provision / pip", ours[0] / plain[0], 1.15) and same
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
