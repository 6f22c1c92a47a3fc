"""`provision build --python` of a prebuilt package, against pip's install of the same wheel.

    python benchmarks/prebuilt.py EXE NAME... [--gpu 8.6]

EXE is a Python with torch, which may be changed. Each package is installed once beforehand, so that its requirements
are there for both. Neither side has the wheel, or what provision learnt of it, in a cache.
"""

import argparse
import json
import os
import sys
import tempfile

from common import PROVISION, timed, verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python")
    parser.add_argument("names", nargs="+")
    parser.add_argument("--gpu", default="8.6")
    arguments = parser.parse_args()
    pip, met = [sys.executable, "-m", "pip", "--python", arguments.python], []
    for name in arguments.names:
        build = [*PROVISION, "build", "--python", arguments.python, "--gpu", arguments.gpu, "--json", name]
        package = json.loads(timed(build)[1])
        timed([*pip, "uninstall", "-y", package["name"]])
        plain, _ = timed([*pip, "install", "--no-cache-dir", f"{package['name']}=={package['version']}"])
        timed([*pip, "uninstall", "-y", package["name"]])
        with tempfile.TemporaryDirectory() as cache:
            os.environ["PROVISION_CACHE_DIR"] = cache
            ours, answer = timed(build)
            del os.environ["PROVISION_CACHE_DIR"]
        if json.loads(answer)["status"] != "prebuilt":
            sys.exit(f"{name} was not installed from a prebuilt wheel")
        print(f"{package['name']}: pip {plain:.1f} s, provision {ours:.1f} s: {ours / plain:.2f}x")
        met.append(verdict("seconds more", ours - plain, 10))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
