"""Wheels with a real compiled module, whose device code is only the headers that nvcc would write."""

import hashlib
import struct
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path
from urllib.parse import quote

from tests.support.building import records

OWN_TAG = "cp{0}{1}-cp{0}{1}-linux_x86_64".format(*sys.version_info)
MODULE = """#include <Python.h>
const unsigned char device_code[] = {%s};
%s
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "%s", 0, -1, 0};
PyMODINIT_FUNC PyInit_%s(void) { return PyModule_Create(&definition); }
"""


def fat_binary(architectures):
    entries = b"".join(
        struct.pack(
            "<HHIQ12xI8xQ16x", 1 if "+PTX" in each else 2, 0, 64, 0, int(each.partition("+")[0].replace(".", "")), 0
        )
        for each in architectures
    )
    return b"\x50\xed\x55\xba\x01\x00\x10\x00" + struct.pack("<Q", len(entries)) + entries


def shared_library(code, *flags):
    with tempfile.TemporaryDirectory() as scratch:
        out, include = Path(scratch, "out.so"), f"-I{sysconfig.get_path('include')}"
        subprocess.run(
            ["gcc", "-shared", "-fPIC", include, "-o", out, "-xc", "-", *flags], input=code.encode(), check=True
        )
        return out.read_bytes()


def cuda_wheel(folder, name, version, module, *, gpus=("8.6",), tag=OWN_TAG, requires=(), code="", flags=(), files=()):
    """Write a wheel whose compiled `module` has device code for `gpus`, and return its path."""
    stem, last = name.replace("-", "_"), module.rpartition(".")[2]
    contents = records(stem, version, *requires)
    contents[f"{stem}-{version}.dist-info/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n"
    contents |= {f"{module.partition('.')[0]}/__init__.py": ""} if "." in module else {}
    source = MODULE % (",".join(map(str, fat_binary(gpus) if gpus else b"0")), code, last, last)
    contents |= {f"{module.replace('.', '/')}.so": shared_library(source, *flags), **dict(files)}
    contents[f"{stem}-{version}.dist-info/RECORD"] = "".join(f"{path},,\n" for path in contents)
    path = Path(folder, f"{stem}-{version}-{tag}.whl")
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as wheel:
        for member, content in contents.items():
            wheel.writestr(member, content)
    return path


def on_index(index, name, *arguments, **options):
    path = cuda_wheel(Path(index, name), name, *arguments, **options)
    with path.with_name("index.html").open("a") as page:
        page.write(f'<a href="{quote(path.name)}#sha256={hashlib.sha256(path.read_bytes()).hexdigest()}">w</a>\n')
    return path


def on_github(root, repository, name, version, *arguments, **options):
    """Publish a release's asset as GitHub lists it: by an absolute path, with no hash."""
    tag = f"v{version.partition('+')[0]}"
    path = cuda_wheel(Path(root, repository, "releases/download", tag), name, version, *arguments, **options)
    listing = Path(root, repository, "releases/expanded_assets", tag, "index.html")
    listing.parent.mkdir(parents=True, exist_ok=True)
    with listing.open("a") as page:
        link = f"/{repository}/releases/download/{tag}/{quote(path.name)}"
        page.write(f'<li><a href="{link}" rel="nofollow" class="Truncate"><span>{path.name}</span></a></li>\n')
    return path


def serve_makers(user):
    """Have the mirror answer for the makers' hosts."""
    hosts = ("https://github.com/", "https://data.pyg.org/")
    with user.config.open("a") as config:
        config.writelines(f'"{host}" = ["{user.mirror.url}"]\n' for host in hosts)


def git_instead_of_github(folder):
    settings = {"KEY_0": f"url.{folder.as_uri()}/.insteadOf", "VALUE_0": "https://github.com/", "COUNT": "1"}
    return {f"GIT_CONFIG_{key}": value for key, value in settings.items()}
