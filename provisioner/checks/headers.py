"""Findings about headers and libraries that a build would not find."""

from collections.abc import Iterator

from provisioner.checks.phrases import prepend_to_variable, set_variable
from provisioner.checks.toolkit import toolkit_advice
from provisioner.findings import Finding, join_lines
from provisioner.machine.headers import CUDART, Located
from provisioner.machine.survey import Machine
from provisioner.rules.stack import Stack
from provisioner.rules.versions import dotted, version

_PACKAGES = {
    "cusparse.h": "libcusparse-dev",
    "cublas_v2.h": "libcublas-dev",
    "cusolverDn.h": "libcusolver-dev",
    "thrust/complex.h": "cuda-cccl",
}


def check(machine: Machine, stack: Stack) -> Iterator[Finding]:
    if machine.python.version:
        yield from _check_python_files(machine)
    nvcc = machine.tools.cuda.at_root
    if nvcc and nvcc.version and not nvcc.stray_link:
        runtime = max(machine.file("cuda_runtime_api.h"), machine.file("cuda_runtime.h"), key=_rank_visibility)
        if not runtime.searched:
            yield _missing_runtime_headers(machine, stack, runtime)
        if runtime.searched or runtime.by_flags:
            yield from _check_library_headers(machine, stack, runtime)
            yield from _check_link_libraries(machine)
            yield from _check_cudnn_header(machine)
        yield from _check_cub(machine, stack)
    yield from _check_cudnn_variables(machine)


def _rank_visibility(file: Located) -> tuple[bool, bool, bool]:
    return file.searched, file.by_flags, bool(file.folder)


def _add_to_include_path(machine: Machine, folder: str) -> str:
    return prepend_to_variable(machine, "INCLUDE" if machine.windows else "CPATH", folder)


def _add_to_link_path(machine: Machine, folder: str) -> str:
    return prepend_to_variable(machine, "LIB" if machine.windows else "LIBRARY_PATH", folder)


def _check_python_files(machine: Machine) -> Iterator[Finding]:
    python, library = machine.python, machine.file(machine.python.library_name)
    release = dotted(python.version[:2])
    full = f"use a full Python, or copy the include and libs folders of a full Python {release} into this one"
    if not machine.file("Python.h").searched:
        yield Finding(
            cause="python-headers-missing",
            summary=f"Python {release} has no headers",
            evidence=f"Python.h is not in {python.include}",
            fix=full if machine.windows else f"install them (Debian and Ubuntu: apt install python{release}-dev)",
        )
    if machine.windows and not library.searched:
        yield Finding(
            cause="python-lib-missing",
            summary=f"the linker will not find {python.library_name}",
            evidence=f"it is in {library.folder}, where this torch does not look"
            if library.folder
            else f"it is not in {python.base_prefix}\\libs",
            fix=_add_to_link_path(machine, library.folder) if library.folder else full,
        )
    crypt = machine.file("crypt.h")
    if machine.needs_crypt_h and machine.tools.cxx.includes and not crypt.searched:
        yield Finding(
            cause="crypt-h-missing",
            summary=f"Python {release}'s Python.h includes crypt.h, which the compiler will not find"
            + (" in JIT builds" if crypt.by_flags else ""),
            evidence=f"{machine.tools.cxx.path} has no crypt.h on its include path",
            fix=join_lines(
                "" if crypt.folder else "install libxcrypt (Debian and Ubuntu: libcrypt-dev), then with conda:",
                _add_to_include_path(machine, crypt.folder or f"{python.prefix}/include"),
            ),
        )


def _missing_runtime_headers(machine: Machine, stack: Stack, runtime: Located) -> Finding:
    cuda = machine.tools.cuda
    toolkit = cuda.at_root.toolkit if cuda.at_root else None
    if not (toolkit and toolkit.include):
        # A lone script that could not be traced to a toolkit may bring its own headers.
        traced = (cuda.at_root and cuda.at_root.has_profile) or any(machine.file(name).searched for name in _PACKAGES)
        return Finding(
            cause="cuda-dev-headers-missing",
            severity="error" if traced and not runtime.by_flags else "warning",
            summary=f"the toolkit at {cuda.root.path} has nvcc but no headers",
            evidence="cuda_runtime_api.h is not on the include path",
            fix=_install_headers(stack, ["cuda-cudart-dev", *_PACKAGES.values()]),
        )
    patched = stack.torch_origin == "conda-forge"
    if toolkit.root != cuda.root.path.rstrip("/\\") and "targets" not in toolkit.include and not patched:
        is_same_major = not stack.torch_cuda or version(toolkit.version)[:1] == stack.torch_cuda[:1]
        return Finding(
            cause="cuda-home-wrong",
            summary=f"torch takes {cuda.root.path} for the toolkit, but only a script that starts nvcc is there",
            evidence=f"the headers and libraries are in {toolkit.root}",
            fix=set_variable(machine, "CUDA_HOME", toolkit.root) if is_same_major else toolkit_advice(machine),
        )
    return Finding(
        cause="conda-cuda-targets-layout" if "targets" in toolkit.include else "cuda-dev-headers-missing",
        summary="the C++ compiler will not find CUDA's headers" + (" in JIT builds" if runtime.by_flags else ""),
        evidence=f"they are in {toolkit.include}, where this torch does not look",
        fix=_add_to_include_path(machine, toolkit.include),
    )


def _check_library_headers(machine: Machine, stack: Stack, runtime: Located) -> Iterator[Finding]:
    def found(name: str) -> bool:
        file = machine.file(name)
        # nvcc knows the Thrust of its own toolkit.
        return file.searched or file.by_flags or (name.startswith("thrust") and bool(file.folder))

    missing = [name for name in _PACKAGES if not found(name)]
    if not missing:
        return
    needed = [name for name in missing if name in machine.torch_includes]
    at_hand = dict.fromkeys(machine.file(name).folder for name in missing)
    yield Finding(
        cause="cuda-dev-headers-missing",
        severity="error" if needed else "warning",
        summary=f"the toolkit lacks {', '.join(missing)}",
        evidence=f"looked in {runtime.folder}; an extension that includes ATen/cuda/CUDAContext.h needs them",
        fix=join_lines(*(_add_to_include_path(machine, folder) for folder in at_hand))
        if all(at_hand)
        else _install_headers(stack, [_PACKAGES[name] for name in missing]),
    )


def _install_headers(stack: Stack, packages: list[str]) -> str:
    cuda = dotted(stack.cuda[:2])
    conda = f"conda install -c conda-forge cuda-version={cuda} {' '.join(packages)}" if stack.cuda >= (12,) else ""
    return join_lines(f"install the whole CUDA {cuda} toolkit" + (", or with conda:" if conda else ""), conda)


def _check_link_libraries(machine: Machine) -> Iterator[Finding]:
    cudart, stub, nvcc = machine.file(CUDART), machine.file("libcuda.so"), machine.tools.cuda.at_root
    if not cudart.searched:
        # A script that could not be traced to a toolkit may bring its own library path.
        certain = cudart.folder or (nvcc and nvcc.has_profile)
        yield Finding(
            cause="cudart-not-linkable",
            severity="error" if certain else "warning",
            summary=f"the linker will not find {CUDART}" + (" in JIT builds" if cudart.by_flags else ""),
            evidence=f"it is in {cudart.folder}, where this torch does not look"
            if cudart.folder
            else f"it is not below {machine.tools.cuda.root.path}",
            fix=_add_to_link_path(machine, cudart.folder) if cudart.folder else "install the toolkit's cuda-cudart-dev",
        )
    if not machine.windows and not stub.searched:
        yield Finding(
            cause="libcuda-stub-missing",
            severity="warning",
            summary="the linker will not find libcuda.so",
            evidence="only an extension that links -lcuda, such as tiny-cuda-nn, needs it",
            fix=_add_to_link_path(machine, stub.folder) if stub.folder else "install the toolkit's cuda-driver-dev",
        )


def _check_cub(machine: Machine, stack: Stack) -> Iterator[Finding]:
    cub, thrust = machine.file("cub/version.cuh"), machine.file("thrust/version.h")
    clash = cub.numbers and thrust.numbers and cub.numbers != thrust.numbers
    if stack.cuda >= (11,) and (clash or machine.cub_home not in ("", thrust.folder, cub.folder)):
        yield Finding(
            cause="cub-thrust-mismatch",
            severity="warning",
            summary="a separate CUB may shadow the toolkit's own",
            evidence=f"CUB {cub.numbers[0]} in {cub.folder} is not Thrust's {thrust.numbers[0]}"
            if clash
            else f"CUB_HOME={machine.cub_home}, and Thrust refuses any CUB but its own",
            fix="remove the separate CUB, and unset CUB_HOME",
        )


def _check_cudnn_variables(machine: Machine) -> Iterator[Finding]:
    # torch reads the first of the two that is set.
    for place, (name, kind) in enumerate(machine.cudnn_variables.items()):
        if kind != "folder":
            yield Finding(
                cause="cudnn-path-wrong",
                severity="error" if kind == "file" and place == 0 else "warning",
                summary=f"{name} names {'a file, not a folder' if kind == 'file' else 'a folder that does not exist'}",
                evidence=f"{name}={machine.environ[name]}",
                fix=f"set {name} to the folder that holds cuDNN's include and lib, or unset it",
            )


def _check_cudnn_header(machine: Machine) -> Iterator[Finding]:
    header = machine.file("cudnn.h")
    if not header.searched:
        yield Finding(
            cause="cudnn-missing",
            severity="warning",
            summary="cudnn.h is not on the include path" + (" of JIT builds" if header.by_flags else ""),
            evidence="only an extension that calls cuDNN needs it",
            fix=_add_to_include_path(machine, header.folder)
            if header.folder
            else "install cuDNN, and set CUDNN_HOME to it",
        )
