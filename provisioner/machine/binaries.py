"""Read shared libraries, of Linux or of Windows, without loading them."""

import mmap
import os
import platform
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from itertools import islice
from pathlib import Path, PurePath
from typing import Any, BinaryIO

from provisioner.rules.binary_fit import BinaryFacts, glibc_floor, in_order
from provisioner.rules.versions import Version, dotted, undotted, version

_TORCH_LIBRARY = re.compile(r"(?i)(?:lib)?(?:c10|torch)(?:_cuda|_cpu|_python)?\.(?:so|dll)")
_TORCH_SYMBOL = re.compile(r"_Z(?:T[VIS]|GV|TH)?N[KRO]*(?:3c10|2at|5torch|6caffe2)|aoti_torch_|THP|torch_")
_CUDA_RUNTIME = re.compile(r"(?i)libcudart\.so\.([0-9]{2})|cudart64_([0-9]{2})")
# nvcc's container of device code has no published format. This is what nvcc 11.8 to 13.0 write, and cuobjdump reads:
# a magic number, the size of all entries, then the entries.
_FAT_BINARY = b"\x50\xed\x55\xba\x01\x00\x10\x00"
_ENTRY = struct.Struct("<H2xIQ12xI8xQ")
"""Its kind, the sizes of its header and its code, its architecture as in sm_86, and flags."""
_PTX, _MACHINE_CODE, _ONE_GPU_ONLY = 1, 2, 0x100000
_NO_CUDA = (b"ot compiled with GPU support", b"ot compiled with CUDA")


def is_binary(name: str) -> bool:
    return bool(re.search(r"\.(?:so(?:\.[0-9]+)*|pyd|dll)$", name))


def is_python_module(path: Path) -> bool:
    """Tell whether a library has an entry point for Python."""
    with _mapped(path) as (_, data):
        return path.suffix in (".so", ".pyd") and data.find(f"PyInit_{path.name.partition('.')[0]}\0".encode()) >= 0


def links_to_torch(path: Path) -> bool:
    """Tell it from the library's tables, without reading its code."""
    with _mapped(path) as (file, data):
        names = (
            _read_pe(data)[0]
            if data[:2] == b"MZ"
            else _TORCH_LIBRARY.findall(_elf_string_table(file).decode("latin-1"))
        )
        return any(map(_TORCH_LIBRARY.fullmatch, names))


def needed_libraries(path: Path) -> list[str]:
    """Name the libraries that a Linux program or library loads."""
    with path.open("rb") as file:
        return _read_elf(file)[0]


def refuses_gpus(path: Path) -> bool:
    """Tell whether a library has the message with which a build for the CPU answers a tensor on a GPU."""
    with _mapped(path) as (_, data):
        return any(data.find(text) >= 0 for text in _NO_CUDA)


def read_binary(path: Path, member: PurePath) -> BinaryFacts:
    """Describe the library that is, or will be, at `member` below site-packages. Any other file has no facts."""
    module = ".".join([*member.parent.parts, member.name.partition(".")[0]])
    with _mapped(path) as (file, data):
        libraries, versions, symbols = _read_pe(data) if data[:2] == b"MZ" else _read_elf(file)
        cuda = next(filter(None, map(_CUDA_RUNTIME.match, libraries)), None)
        return BinaryFacts(
            module=module,
            architectures=in_order(_architectures(data)),
            glibc=glibc_floor(versions),
            cuda=int(cuda[1] or cuda[2]) if cuda else 0,
            torch_symbols=symbols,
        )


def read_installed(package: metadata.Distribution) -> dict[Path, BinaryFacts]:
    """Describe an installed package's libraries, by their paths."""
    files = {Path(str(file.locate())): file for file in package.files or () if is_binary(file.name)}
    return {path: read_binary(path, member) for path, member in files.items() if path.is_file()}


def host_glibc() -> Version:
    """Return this machine's glibc, or the one that conda and pixi are told to assume. Windows has none."""
    return version(os.environ.get("CONDA_OVERRIDE_GLIBC") or platform.libc_ver()[1])[:2]


def torch_lacks(torch: Path, symbols: Sequence[str]) -> str:
    """Return the first of these symbols that no library in torch's folder names, or "" if it has no libraries."""
    table, names = _torch_names(torch)
    # A linker keeps a name that ends another one only once.
    lacking = (symbol for symbol in symbols if symbol not in names and f"{symbol}\0" not in table)
    return next(lacking, "") if table else ""


@cache
def _torch_names(torch: Path) -> tuple[str, frozenset[str]]:
    table = ""
    for path in filter(lambda path: _TORCH_LIBRARY.fullmatch(path.name), torch.glob("lib/*")):
        with _mapped(path) as (file, data):
            table += (_pe_export_table(data) if data[:2] == b"MZ" else _elf_string_table(file)).decode("latin-1")
    return table, frozenset(table.split("\0"))


@contextmanager
def _mapped(path: Path) -> Iterator[tuple[BinaryIO, Any]]:
    with path.open("rb") as file:
        if not path.stat().st_size:
            yield file, b""
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield file, data


def _architectures(data: bytes) -> Iterator[str]:
    start = data.find(_FAT_BINARY)
    while start >= 0:
        at = start + 16
        end = min(at + int.from_bytes(data[start + 8 : at], "little"), len(data))
        while at + _ENTRY.size <= end:
            kind, header, code, number, flags = _ENTRY.unpack_from(data, at)
            if kind not in (_PTX, _MACHINE_CODE, 4, 8) or header < _ENTRY.size or not 10 <= number < 1000:
                break
            if kind in (_PTX, _MACHINE_CODE):
                yield dotted(undotted(str(number))) + "a" * bool(flags & _ONE_GPU_ONLY) + "+PTX" * (kind == _PTX)
            at += header + code
        start = data.find(_FAT_BINARY, min(at, len(data)))


def _read_elf(file: BinaryIO) -> tuple[list[str], list[str], list[str]]:
    """Return the libraries, the symbol versions and the symbols of torch's that a library needs."""
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    libraries: list[str] = []
    versions: list[str] = []
    symbols: list[str] = []
    with suppress(ELFError):  # It may be a linker script.
        sections: dict[str, Any] = {section["sh_type"]: section for section in ELFFile(file).iter_sections()}
        if dynamic := sections.get("SHT_DYNAMIC"):
            libraries = [tag.needed for tag in dynamic.iter_tags("DT_NEEDED")]
        if needs := sections.get("SHT_GNU_verneed"):
            versions = [needed.name for _, some in needs.iter_versions() for needed in some]
        if any(map(_TORCH_LIBRARY.fullmatch, libraries)):
            # What a library needs comes before what it defines, which may be a hundred times as much.
            count = sections["SHT_GNU_HASH"].params["symoffset"] if "SHT_GNU_HASH" in sections else 0
            symbols = [
                symbol.name
                for symbol in islice(sections["SHT_DYNSYM"].iter_symbols(), count if count > 1 else None)
                if (symbol["st_shndx"], symbol["st_info"]["bind"]) == ("SHN_UNDEF", "STB_GLOBAL")
                if _TORCH_SYMBOL.match(symbol.name)
            ]
    return libraries, versions, symbols


def _elf_string_table(file: BinaryIO) -> bytes:
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    with suppress(ELFError):
        if section := ELFFile(file).get_section_by_name(".dynstr"):
            return bytes(section.data())
    return b""


def _read_pe(data: bytes) -> tuple[list[str], list[str], list[str]]:
    import pefile

    imported: dict[str, list[Any]] = {}
    with suppress(pefile.PEFormatError):
        library = pefile.PE(data=data, fast_load=True)
        library.parse_data_directories([pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_IMPORT"]])
        imported = {entry.dll.decode(): entry.imports for entry in getattr(library, "DIRECTORY_ENTRY_IMPORT", ())}
    of_torch = (each.name for name in filter(_TORCH_LIBRARY.fullmatch, imported) for each in imported[name])
    # pefile cuts a longer name short.
    return (
        list(imported),
        [],
        [name.decode() for name in of_torch if name and len(name) < pefile.MAX_IMPORT_NAME_LENGTH],
    )


def _pe_export_table(data: bytes) -> bytes:
    import pefile

    with suppress(pefile.PEFormatError):
        library = pefile.PE(data=data, fast_load=True)
        table = library.OPTIONAL_HEADER.DATA_DIRECTORY[pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_EXPORT"]]
        return bytes(library.get_data(table.VirtualAddress, table.Size)) if table.Size else b""
    return b""
