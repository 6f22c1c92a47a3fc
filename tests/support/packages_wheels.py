"""Tiny installable wheels with the names, tags and requirements of torch's, on a default index and on PyTorch's."""

import hashlib
import io
import tarfile
import zipfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from urllib.parse import quote

LINUX, ARM, WINDOWS = "manylinux_2_28_x86_64", "manylinux_2_28_aarch64", "win_amd64"
ON_X86 = '; platform_system == "Linux" and platform_machine == "x86_64"'
LIBRARIES = ("cublas", "cusparse", "cusolver", "curand")
# Larger than the end of a file that is read to find its metadata.
PADDING = 300_000


@dataclass(frozen=True)
class Wheel:
    name: str
    version: str
    tag: str = "py3-none-any"
    requires: tuple = ()
    cuda: str | None = None
    yanked: bool = False
    code: str = ""

    @property
    def filename(self):
        return f"{self.name.replace('-', '_')}-{self.version}-{self.tag}.whl"


def _tag(python, platform):
    return f"cp{python}-cp{python}-{platform}"


def _runtime(cuda):
    major = cuda.split(".")[0]
    if major == "13":
        return (
            f'cuda-toolkit[{",".join(LIBRARIES)}]=={cuda}.2; platform_system == "Linux"',
            "nvidia-cudnn-cu13==9.19.0",
        )
    names = (*(f"nvidia-{name}-cu{major}" for name in LIBRARIES), f"nvidia-cudnn-cu{major}==9.10.2")
    return tuple(f"{name}{ON_X86}" for name in (f"nvidia-cuda-runtime-cu{major}=={cuda}.90", *names))


def default_wheels():
    """As on PyPI, the Windows and older ARM builds are for the CPU, yet their metadata names CUDA."""
    releases = [("2.6.0", "12.4", "0.21.0"), ("2.8.0", "12.8", "0.23.0"), ("2.10.0", "12.8", "0.25.0")]
    for torch, cuda, vision in [*releases, ("2.11.0", "13.0", "0.26.0")]:
        for tag in (_tag(311, LINUX), _tag(312, LINUX), _tag(312, WINDOWS), _tag(312, ARM)):
            yield Wheel("torch", torch, tag, _runtime(cuda), None if WINDOWS in tag else cuda)
            yield Wheel("torchvision", vision, tag, (f"torch=={torch}",))
            yield Wheel("torchaudio", torch, tag, (f"torch=={torch}",) if torch != "2.11.0" else ())
    yield Wheel("torch", "2.12.0", _tag(312, LINUX), _runtime("13.0"), "13.0", yanked=True)
    yield Wheel("torch", "2.12.1rc1", _tag(312, LINUX), _runtime("13.0"), "13.0")
    yield Wheel("torch", "2.12.1", f"cp313-cp313t-{LINUX}", _runtime("13.0"), "13.0")
    for cuda in ("11.8", "12.4", "12.6", "12.8"):
        yield Wheel(f"nvidia-cuda-runtime-cu{cuda[:2]}", f"{cuda}.90")
    for suffix in ("-cu11", "-cu12", ""):
        yield from (Wheel(f"nvidia-{name}{suffix}", "12.0") for name in LIBRARIES)
    yield from (Wheel(f"nvidia-cudnn-cu{major}", "9.19.0" if major == 13 else "9.10.2") for major in (11, 12, 13))
    yield Wheel("cuda-toolkit", "13.0.2", requires=tuple(f'nvidia-{name}; extra == "{name}"' for name in LIBRARIES))
    yield Wheel("lpips", "0.1.4", requires=("torch>=0.4", "torchvision>=0.2"))
    yield from (Wheel("numpy", version) for version in ("1.26.4", "2.3.0"))


def pytorch_wheels(variant):
    cuda = f"{variant[2:-1]}.{variant[-1]}"
    releases = {"cu118": [("2.7.1", "0.22.1")], "cu130": [("2.10.0", "0.25.0"), ("2.11.0", "0.26.0")]}
    for torch, vision in releases.get(variant, [("2.10.0", "0.25.0")]):
        for platform in (LINUX, WINDOWS):
            runtime = _runtime(cuda) if platform == LINUX else ()
            yield Wheel("torch", f"{torch}+{variant}", _tag(312, platform), runtime, cuda)
            yield Wheel("torchvision", f"{vision}+{variant}", _tag(312, platform), (f"torch=={torch}+{variant}",))


def all_wheels():
    """By the index's path on the mirror."""
    variants = {f"whl/{variant}": list(pytorch_wheels(variant)) for variant in ("cu118", "cu126", "cu128", "cu130")}
    return {"simple": list(default_wheels()), **variants}


def write_indexes(root):
    """As on many mirrors, the default index has no .metadata files, and links to its wheels by relative paths."""
    for index, wheels in all_wheels().items():
        publish_wheels(Path(root, index), wheels, metadata_files=index != "simple")


def publish_wheels(index, wheels, *, metadata_files=False):
    for wheel in wheels:
        folder = Path(index, wheel.name)
        folder.mkdir(parents=True, exist_ok=True)
        metadata = _write(folder / wheel.filename, wheel)
        digest = hashlib.sha256((folder / wheel.filename).read_bytes()).hexdigest()
        if metadata_files:
            (folder / f"{wheel.filename}.metadata").write_text(metadata)
        marks = ' data-core-metadata="true"' * metadata_files + ' data-yanked=""' * wheel.yanked
        with (folder / "index.html").open("a") as page:
            page.write(f'<a href="{quote(wheel.filename)}#sha256={digest}"{marks}>{wheel.filename}</a>\n')


def publish_archive(index, name, version, files):
    """Gives the source archive's hash."""
    path = Path(index, name, f"{name}-{version}.tar.gz")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz") as archive:
        for file, text in files.items():
            member = tarfile.TarInfo(f"{name}-{version}/{file}")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    with path.with_name("index.html").open("a") as page:
        page.write(f'<a href="{path.name}#sha256={digest}">{path.name}</a>\n')
    return digest


def _write(path, wheel):
    module = wheel.name.replace("-", "_")
    info = f"{module}-{wheel.version}.dist-info"
    extras = LIBRARIES if wheel.name == "cuda-toolkit" else ()
    metadata = f"Metadata-Version: 2.1\nName: {wheel.name}\nVersion: {wheel.version}\n"
    metadata += "".join(f"Provides-Extra: {extra}\n" for extra in extras)
    metadata += "".join(f"Requires-Dist: {needed}\n" for needed in wheel.requires)
    files = {
        f"{module}/__init__.py": wheel.code,
        f"{module}/version.py": f"__version__ = {wheel.version!r}\ncuda = {wheel.cuda!r}\n",
    }
    files |= {"torch/padding": " " * PADDING} if wheel.name == "torch" else {}
    files |= {
        f"{info}/METADATA": metadata,
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {wheel.tag}\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in (*files, f"{info}/RECORD"))
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    return metadata


def publish_setuptools(index):
    """Offer the tests' own setuptools and wheel, with which the generated environments can build."""
    for name in ("setuptools", "wheel", "packaging"):
        package = metadata.distribution(name)
        path = Path(index, name, f"{name}-{package.version}-py3-none-any.whl")
        path.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(path, "w") as wheel:
            for file in package.files:
                if not {"..", "__pycache__", "tests", "INSTALLER"} & set(file.parts) and file.locate().is_file():
                    wheel.write(file.locate(), str(file))
        (path.parent / "index.html").write_text(f'<a href="{path.name}">{path.name}</a>')
