"""What the fixtures of earlier releases need in order to install, and the repository that 0.2's were made from."""

import json
import re
import shutil
import sys

import pytest

from tests.support.backend import plain_package
from tests.support.packages_wheels import Wheel, publish_wheels

REPOSITORY_FILES = {
    "requirements.txt": "torch>=2.8\nlpips\nplain==1.0\n",
    **{f"ops/{name}": text for name, text in plain_package("ops", "helper").items()},
}

needs_python_3_11 = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="the lock's wheels are for 3.11, and the generated Python is this one"
)


def offer_packages(user, folder):
    """Serve a copy of the user's channels with more wheels, and point pip at it."""
    user.mirror.folder = shutil.copytree(user.mirror.folder, folder / "channels")
    publish_wheels(
        user.mirror.folder / "simple", [Wheel(name, "1.0") for name in ("helper", "plain", "stray", "wheel")]
    )
    user.env |= {"PIP_CONFIG_FILE": "/dev/null", "PIP_FIND_LINKS": None, "PIP_EXTRA_INDEX_URL": None}
    user.env["PIP_INDEX_URL"] = f"{user.mirror.url}simple"


def with_this_machines_hashes(lock, channels):
    """The generated conda packages hold the path of the Python that runs the tests, so their hashes differ."""
    records = json.loads((channels / "conda-forge/linux-64/repodata.json").read_text())["packages"]

    def with_hashes(match):
        record = records[match[1]]
        return f"/{match[1]}{match[2]}\n  sha256: {record['sha256']}\n  md5: {record['md5']}"

    pattern = r"/([^/\n]+)(\n  build_number: 0|)\n  sha256: \w+\n  md5: \w+"
    lock.write_text(re.sub(pattern, with_hashes, lock.read_text()))
