"""Tiny installable packages with the names, builds and dependencies of the real ones, in three channels.

They hold stand-ins: `python` starts the Python that runs the tests, and `nvcc` only tells its version.
"""

import hashlib
import io
import json
import sys
import tarfile
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.packages_wheels import write_indexes

PLATFORMS = ("linux-64", "linux-aarch64", "win-64")
LABEL = "nvidia/label/cuda-11.8.0"
DEV = ("libcublas-dev", "libcusparse-dev", "libcusolver-dev", "libcurand-dev", "cuda-nvrtc-dev", "cuda-cccl")
SITE = f"lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages"


@dataclass
class Record:
    name: str
    version: str
    build: str = "0"
    depends: tuple = ()
    constrains: tuple = ()
    files: dict = field(default_factory=dict)


def nvcc_script(version):
    minor = ".".join(version.split(".")[:2])
    return f'#!/bin/sh\necho "Cuda compilation tools, release {minor}, V{version}"\n'


def make_toolkit(root, version, *, headers=True):
    """A stand-in for an installed toolkit."""
    files = {"bin/nvcc": nvcc_script(version), "bin/nvcc.profile": "", "lib64/libcudart.so": ""}
    for name, text in (files | ({"include/cuda_runtime.h": ""} if headers else {})).items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
    return Path(root)


def _cuda(minor):
    return f"cuda-version {minor}.*"


def _python(version, platform):
    if platform == "win-64":
        return Record("python", f"{version}.1", "0_cpython", files={"Lib/site-packages/README.txt": ""})
    real = Path(sys.executable).resolve()
    files = {
        f"bin/{Path(SITE).parent.name}": f'#!/bin/bash\nexec -a "$0" "{real}" "$@"\n',
        "bin/python": Path(Path(SITE).parent.name),
        "pyvenv.cfg": f"home = {real.parent}\n",
        f"{SITE}/README.txt": "",
    }
    # pixi starts Python by its versioned name.
    files.setdefault(f"bin/python{version}", files["bin/python"])
    return Record("python", f"{version}.1", "0_cpython", files=files)


def forge_torch(version, cuda, python, *more):
    major = cuda.split(".")[0]
    runtime = f"cudatoolkit {cuda}.*" if major == "11" else f"cuda-version >={cuda},<{int(major) + 1}"
    build = f"cuda{cuda.replace('.', '')}_mkl_py{python.replace('.', '')}_h0_300"
    files = {f"{SITE}/torch/version.py": f"__version__ = '{version}'\ncuda = '{cuda}'\n"}
    files[f"{SITE}/torch/__init__.py"] = ""
    return Record("pytorch", version, build, ("__cuda", f"python {python}.*", runtime, "cudnn", *more), files=files)


def forge_toolkit(platform, nvcc):
    minor, target = nvcc.rsplit(".", 1)[0], f"targets/{'sbsa' if 'aarch' in platform else 'x86_64'}-linux"
    host = "vs2019_win-64" if platform == "win-64" else f"gxx_{platform}"
    yield Record("cuda-nvcc", nvcc, depends=(f"cuda-nvcc_{platform} {nvcc}.*", host))
    yield Record(f"cuda-nvcc_{platform}", nvcc, depends=(_cuda(minor),), files={"bin/nvcc": nvcc_script(nvcc)})
    files = {f"{target}/include/cuda_runtime.h": minor, f"{target}/lib/libcudart.so": ""}
    yield Record("cuda-cudart-dev", nvcc, depends=(_cuda(minor),), files=files)
    # As on a partial mirror, one minor has a compiler and not the headers that torch needs.
    for name in DEV if minor != "12.0" else DEV[:1]:
        yield Record(name, nvcc, depends=(_cuda(minor),))


def conda_forge(platform):
    yield from (_python(version, platform) for version in ("3.10", "3.11", "3.12", "3.13"))
    for minor in ("11.7", "11.8", "12.0", "12.1", "12.4", "12.6", "12.8", "12.9", "13.0", "13.2"):
        yield Record("cuda-version", minor, constrains=(f"cudatoolkit {minor}.*", f"__cuda >={minor[:2]}"))
    for nvcc in ("12.0.76", "12.1.105", "12.4.131", "12.6.85", "12.8.93", "12.9.86", "13.0.88", "13.2.51"):
        yield from forge_toolkit(platform, nvcc)
    yield Record("cuda-nvtx-dev", "12.9.79", depends=(_cuda("12.9"),))
    yield Record("cudatoolkit", "11.8.0")
    for version, major in (("8.9.7", 11), ("9.10.1", 11), ("9.10.2", 12), ("9.13.1", 12), ("9.13.2", 13)):
        needs = f"cuda-version >={major},<{major + 1}"
        yield Record("cudnn", version, depends=(needs,), files={"include/cudnn.h": version})
    plain = {"ninja": ["1.13"], "pip": ["25.0"], "cmake": ["4.1"], "wheel": ["0.45"], "mkl": ["2024.0", "2025.1"]}
    plain |= {"setuptools": ["69.5", "75.8", "81.0", "84.0"], "numpy": ["1.26", "2.3"], "tqdm": ["4.66", "4.67"]}
    plain |= {"glm": ["1.0"], "vs2019_win-64": ["19.29"]}
    for name, versions in plain.items():
        for version in versions:
            yield Record(name, version, files={f"share/{name}/version.txt": version})
    yield Record("pytorch", "2.11.0", "cpu_mkl_py312_h0_100", ("python 3.12.*",))

    if platform == "win-64":
        yield from (forge_torch(*each) for each in [("2.7.1", "12.6", "3.12"), ("2.10.0", "12.8", "3.12")])
        return
    yield Record("ccache", "4.12", files={"bin/ccache": '#!/bin/sh\nexec "$@"\n'})
    triple = f"bin/{'aarch64' if 'aarch' in platform else 'x86_64'}-conda-linux-gnu"
    for version in ("10.4.0", "11.4.0", "12.4.0", "13.3.0", "14.3.0", "15.2.0"):
        files = {f"{triple}-{name}": f"#!/bin/sh\necho {version}\n" for name in ("cc", "c++")}
        files["etc/conda/activate.d/gxx.sh"] = "export CXX=bare-name CXXFLAGS=-O2\n"
        yield Record(f"gxx_{platform}", version, depends=(f"sysroot_{platform}",), files=files)
    for version in ("2.17", "2.28", "2.42"):
        yield Record(f"sysroot_{platform}", version, depends=(f"__glibc >={min(version, '2.28')}",))
    yield from (forge_torch("2.10.0", "12.9", python) for python in ("3.11", "3.13"))
    yield forge_torch("2.11.0", "12.9", "3.12", "withdrawn-package")
    if platform == "linux-64":
        builds = [("2.1.2", "11.8", "3.10"), ("2.5.1", "11.8", "3.12"), ("2.1.2", "12.0", "3.10")]
        builds += [("2.5.1", "12.0", "3.12"), ("2.5.1", "12.6", "3.12"), ("2.7.1", "12.6", "3.12")]
        yield from (forge_torch(*each) for each in [*builds, ("2.10.0", "13.0", "3.12")])


def label(platform):
    if platform != "linux-aarch64":
        yield Record("cuda-nvcc", "11.8.89", files={"bin/nvcc": nvcc_script("11.8.89")})
        yield Record("cuda-cudart", "11.8.89")
        files = {"include/cuda_runtime.h": "11.8", "lib/libcudart.so": ""}
        yield Record("cuda-cudart-dev", "11.8.89", depends=("cuda-cudart >=11.8.89",), files=files)
        yield from (Record(name, "11.8.89") for name in DEV)


def pytorch(platform):
    if platform != "linux-aarch64":
        yield Record("pytorch-cuda", "11.8", depends=("cuda-cudart >=11.8,<12.0",))
        yield Record("pytorch", "2.5.1", "py3.12_cpu_0", ("python 3.12.*",))
        for version in ("2.0.1", "2.3.1"):
            needs = ("python 3.11.*", "pytorch-cuda >=11.8,<11.9", "mkl >=2018")
            yield Record("pytorch", version, "py3.11_cuda11.8_cudnn8_0", needs)


def write_channels(root):
    write_indexes(root)
    for name, records in {"conda-forge": conda_forge, LABEL: label, "pytorch": pytorch}.items():
        for platform in (*PLATFORMS, "noarch"):
            publish(Path(root, name, platform), [] if platform == "noarch" else records(platform), sha256=name != LABEL)


def publish(folder, records, *, sha256=True, timestamp=1_700_000_000_000):
    """Add packages to one subdir of a channel."""
    folder.mkdir(parents=True, exist_ok=True)
    index = folder / "repodata.json"
    data = json.loads(index.read_text()) if index.exists() else {"info": {"subdir": folder.name}, "packages": {}}
    for record in records:
        entry = {key: value for key, value in vars(record).items() if key != "files"}
        entry |= {"build_number": 0, "subdir": folder.name, "timestamp": timestamp}
        archive = _archive(entry, record.files)
        entry |= {"md5": hashlib.md5(archive).hexdigest(), "size": len(archive)}
        entry |= {"sha256": hashlib.sha256(archive).hexdigest()} if sha256 else {}
        filename = f"{record.name}-{record.version}-{record.build}.tar.bz2"
        (folder / filename).write_bytes(archive)
        data["packages"][filename] = entry
    index.write_text(json.dumps(data))


def _archive(index, files):
    """A file's content is text, or a Path for a link."""
    paths = [
        {"_path": name, "path_type": "softlink", "size_in_bytes": 0}
        if isinstance(text, Path)
        else {
            "_path": name,
            "path_type": "hardlink",
            "sha256": hashlib.sha256(text.encode()).hexdigest(),
            "size_in_bytes": len(text.encode()),
        }
        for name, text in files.items()
    ]
    info = {"info/index.json": json.dumps(index), "info/paths.json": json.dumps({"paths": paths, "paths_version": 1})}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:bz2") as tar:
        for name, text in (info | {"info/files": "\n".join(files)} | files).items():
            member = tarfile.TarInfo(name)
            member.mode = 0o755
            if isinstance(text, Path):
                member.type, member.linkname = tarfile.SYMTYPE, str(text)
                tar.addfile(member)
            else:
                member.size = len(text.encode())
                tar.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()
