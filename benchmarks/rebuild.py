"""What a build costs the second time.

    python benchmarks/rebuild.py PROJECT FOLDER

PROJECT is a folder made by `provision create`, and FOLDER an extension. pip builds a copy with no compiler cache.
`provision build` then builds one checkout, again after an edit of setup.py (ccache has every file), and a second
checkout with an empty ccache (the store has it). It is uninstalled afterwards; your own caches are not touched.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from common import PROVISION, timed, verdict

PIP = [*PROVISION, "run", "python", "-m", "pip"]


def timed_build(project: Path | None, status: str, *arguments: str | Path) -> tuple[float, str]:
    """Return the seconds, and the package's name."""
    seconds, answer = timed([*PROVISION, "build", *arguments, "--json"], project)
    built = json.loads(answer)
    if built["status"] != status or not any(binary["architectures"] for binary in built["binaries"]):
        sys.exit(f"expected device code and the status {status}:\n{answer}")
    return seconds, built["name"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("project", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    project = arguments.project
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for_pip, first, second = (shutil.copytree(arguments.folder, scratch / name) for name in ("pip", "one", "two"))
        os.environ.setdefault("MAX_JOBS", str(os.cpu_count()))
        os.environ.update(PROVISION_WHEELS=str(scratch / "store"), PROVISION_CCACHE="0")
        plain = timed([*PIP, "install", "--no-build-isolation", "--no-deps", for_pip], project)[0]
        os.environ.update(CCACHE_DIR=str(scratch / "ccache"), PROVISION_CCACHE="1")
        cold, name = timed_build(project, "built", first)
        try:
            with (first / "setup.py").open("a") as script:
                script.write("\n")
            again = timed_build(project, "built", first)[0]
            timed([*PIP, "uninstall", "-y", name], project)
            os.environ["CCACHE_DIR"] = str(scratch / "empty")
            stored = timed_build(project, "stored", second)[0]
        finally:
            timed([*PIP, "uninstall", "-y", name], project)
    print(f"pip {plain:.1f} s, first build {cold:.1f} s, from ccache {again:.1f} s, from the store {stored:.1f} s")
    met = [verdict("from ccache / pip", again / plain, 0.1), verdict("second checkout / pip", stored / plain, 0.05)]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
