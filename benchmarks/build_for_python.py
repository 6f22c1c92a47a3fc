"""`provision build --python` against the same pip build with its variables set by hand.

    python benchmarks/build_for_python.py EXE FOLDER [--gpu 9.0]

EXE is a Python with torch from wheels and setuptools, which may be changed. Both build a copy of the extension in
FOLDER with the cached toolchain, the same jobs and no cache, so the ratio is what provision itself adds.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import PROVISION, timed, verdict
from rebuild import timed_build


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gpu", default="9.0")
    arguments = parser.parse_args()
    os.environ.setdefault("MAX_JOBS", str(os.cpu_count()))
    os.environ.update(PROVISION_CCACHE="0", PROVISION_ARCHS=arguments.gpu)
    show = [arguments.python, "-c", "import json, os, torch; print(json.dumps(dict(os.environ)))"]
    by_hand = json.loads(timed([*PROVISION, "run", "--python", arguments.python, *show])[1])
    pip = [sys.executable, "-m", "pip", "--python", arguments.python]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PROVISION_WHEELS"] = str(Path(folder, "store"))
        for_pip, for_us = (shutil.copytree(arguments.folder, Path(folder, name)) for name in ("pip", "ours"))
        start = time.perf_counter()
        subprocess.run(
            [*pip, "install", "--quiet", "--no-build-isolation", "--no-deps", for_pip], env=by_hand, check=True
        )
        plain = time.perf_counter() - start
        ours, name = timed_build(None, "built", for_us, "--python", arguments.python, "--gpu", arguments.gpu)
        timed([*pip, "uninstall", "-y", name])
    print(f"pip {plain:.1f} s, provision {ours:.1f} s")
    sys.exit(0 if verdict("build --python / pip by hand", ours / plain, 1.1) else 1)


if __name__ == "__main__":
    main()
