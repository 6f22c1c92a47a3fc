"""Unpack and pack wheels, and label one with the torch, CUDA and glibc that it needs."""

import re
import shutil
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from email import message_from_bytes, message_from_string
from email.policy import EmailPolicy
from importlib import metadata
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from packaging.utils import canonicalize_name, parse_wheel_filename
from wheel.wheelfile import WheelFile

from provisioner.errors import BadInput
from provisioner.extensions.request import LabelledWheel
from provisioner.machine.binaries import is_binary, read_binary
from provisioner.rules.binary_fit import uses_stable_abi
from provisioner.rules.requirement_syntax import name_in, parse_requirements
from provisioner.rules.stack import Stack
from provisioner.rules.versions import dotted

_HEADERS = EmailPolicy(utf8=True, max_line_length=0, refold_source="none")
_ARCHITECTURES = "CUDA-Architectures"


def unpack(wheel: Path, folder: Path) -> None:
    """Unpack a wheel into the layout that it will have in site-packages."""
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            file = Path(archive.extract(member, folder))
            if member.external_attr >> 16 & 0o111:
                file.chmod(0o755)
    for library in [*folder.glob("*.data/purelib"), *folder.glob("*.data/platlib")]:
        shutil.copytree(library, folder, dirs_exist_ok=True)
        shutil.rmtree(library)


def pack(folder: Path, wheel: Path, *, compress: bool) -> None:
    wheel.parent.mkdir(parents=True, exist_ok=True)
    with WheelFile(wheel, "w", zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED) as archive:
        archive.write_files(str(folder))


def info_folder(folder: Path) -> Path:
    return next(folder.glob("*.dist-info"))


def distribution(folder: Path) -> metadata.Distribution:
    return metadata.Distribution.at(info_folder(folder))


def members(folder: Path) -> list[str]:
    """List an unpacked wheel's files, without its .dist-info and .data folders."""
    files = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    return sorted(file for file in files if not file.partition("/")[0].endswith((".dist-info", ".data")))


def is_module(name: str) -> bool:
    """Return whether a binary may be one that Python loads by itself."""
    return name.endswith((".so", ".pyd"))


def label_wheel(built: Path, stack: Stack, out: Path, architectures: Sequence[str] = ()) -> LabelledWheel:
    """Write a copy of `built` into `out`. It replaces a wheel of that name only if it runs on all the same GPUs."""
    name, old_version, _, tags = parse_wheel_filename(built.name)
    with ZipFile(built) as source:
        scratch = built.with_name("libraries")
        libraries = [Path(source.extract(member, scratch)) for member in filter(is_binary, source.namelist())]
        facts = [read_binary(library, library) for library in libraries]
        glibc = max((each.glibc for each in facts), default=())
        stated = source.read(next(each for each in source.namelist() if re.fullmatch(r"[^/]+-info/METADATA", each)))
        label, torch = _label(stack, stated, is_stable=uses_stable_abi(facts, is_abi3="-abi3-" in built.name))
        new_version = f"{old_version}{'.' if old_version.local else '+'}{label}"
        stem = f"{name.replace('-', '_')}-{new_version}"
        python, abi, platform = built.stem.split("-")[-3:]
        if glibc and platform.startswith("linux_"):
            platform = f"manylinux_{glibc[0]}_{glibc[1]}{platform.removeprefix('linux')}"
        path = out / f"{stem}-{python}-{abi}-{platform}.whl"
        if replaced := path.exists():
            _check_replaceable(path, architectures)
        new_tags = sorted({f"{tag.interpreter}-{tag.abi}-{part}" for tag in tags for part in platform.split(".")})
        draft = built.with_name("labelled") / path.name
        draft.parent.mkdir(exist_ok=True)
        with WheelFile(draft, "w") as target:
            for member in source.infolist():
                content = source.read(member)
                member.filename = re.sub(r"^[^/]+(?=\.(dist-info|data)/)", stem, member.filename)
                if member.filename == f"{stem}.dist-info/METADATA":
                    content = _metadata(content, new_version, torch)
                elif member.filename == f"{stem}.dist-info/WHEEL":
                    content = _with_tags(content + f"\n{_ARCHITECTURES}: {' '.join(architectures)}".encode(), new_tags)
                if member.filename != target.record_path:
                    target.writestr(member, content)
    out.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_bytes(draft.read_bytes())
    partial.replace(path)
    return LabelledWheel(
        path=path,
        name=name,
        version=new_version,
        torch=" or ".join(torch),
        glibc=glibc,
        architectures=architectures,
        replaced=replaced,
    )


def _label(stack: Stack, metadata: bytes, *, is_stable: bool) -> tuple[str, list[str]]:
    """Return a wheel's local version, and its requirements on torch."""
    cuda, release = f"cu{dotted(stack.torch_cuda[:2]).replace('.', '')}", dotted(stack.torch[:2])
    if not is_stable:
        # The pattern also admits a wheel's 2.5.1+cu118 and conda-forge's 2.5.1.post303.
        return f"{cuda}torch{release}", [f"torch=={dotted(stack.torch)}.*"]
    stated = parse_requirements(message_from_bytes(metadata).get_all("Requires-Dist", []))
    own = [each for each in stated if canonicalize_name(each.name) == "torch"]
    if any(each.specifier and "extra" not in str(each.marker) for each in own):
        return cuda, list(map(str, own))
    return f"{cuda}torch{release}andhigher", [f"torch>={release}"]


def _check_replaceable(wheel: Path, architectures: Sequence[str]) -> None:
    """Refuse to replace a wheel that serves GPUs which the new one does not. Its WHEEL file lists them."""
    listed = None
    with suppress(BadZipFile, StopIteration), ZipFile(wheel) as archive:
        text = archive.read(next(name for name in archive.namelist() if name.endswith(".dist-info/WHEEL")))
        listed = message_from_bytes(text)[_ARCHITECTURES]
    lost = [entry for entry in (listed or "").split() if not {entry, f"{entry}+PTX"} & set(architectures)]
    if listed is None or lost:
        raise BadInput(
            f"{wheel} exists, and "
            + (
                f"has code for {', '.join(lost)} that the new wheel lacks"
                if lost
                else "does not say which GPUs it is for"
            ),
            cause="wheel-exists",
            evidence="the new wheel was not written",
            fix="give another --out, delete that file, or build one wheel for all the GPUs",
        )


def _metadata(content: bytes, new_version: str, torch: Sequence[str]) -> bytes:
    """Set the version, and replace the requirements on torch."""
    headers, separator, description = content.decode().replace("\r\n", "\n").partition("\n\n")
    message = message_from_string(headers, policy=_HEADERS)
    required = [text for text in message.get_all("Requires-Dist", []) if canonicalize_name(name_in(text)) != "torch"]
    message.replace_header("Version", new_version)
    del message["Requires-Dist"]
    for text in (*torch, *required):
        message["Requires-Dist"] = str(text)
    return (message.as_string().rstrip("\n") + (separator or "\n") + description).encode()


def _with_tags(content: bytes, tags: list[str]) -> bytes:
    lines = [line for line in content.decode().splitlines() if line and not line.startswith(("Tag:", "Build:"))]
    return "".join(f"{line}\n" for line in [*lines, *(f"Tag: {tag}" for tag in tags)]).encode()
