from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from provisioner.findings import errors
from provisioner.rules import architectures
from provisioner.rules.architectures import Architecture, parse_gpu
from provisioner.rules.cuda import releases
from provisioner.rules.judge import fitting_wheel, judge
from provisioner.rules.msvc import known_toolsets, toolset_range, windows_flags
from provisioner.rules.packages import Package, judge_packages
from provisioner.rules.stack import Gpu, NvccLimits, Stack
from provisioner.rules.tables import table
from provisioner.rules.torch import known_wheels
from provisioner.rules.versions import Span, dotted, version

TORCHES = [(1, 13, 1), *((2, minor, 0) for minor in range(17))]
gpus = st.sampled_from(architectures.known_capabilities()).map(lambda each: Gpu(capability=each))


def maybe(values):
    return st.sampled_from([(), *values])


stacks = st.builds(
    Stack,
    platform=st.sampled_from(["", "linux-64", "win-64"]),
    cuda=maybe([*releases(), (12, 7), (14, 0)]),
    torch=maybe(TORCHES),
    torch_cuda=maybe(releases()),
    torch_origin=st.sampled_from([None, "conda-forge", "wheel"]),
    gcc=maybe([(major, 3) for major in range(4, 18)]),
    msvc=maybe([*known_toolsets(), (14, 60)]),
    glibc=maybe([(2, 17), (2, 41), (2, 42)]),
    cudnn=maybe([(8, 9), (9, 10), (9, 11)]),
    driver=maybe([(450, 1), (535, 54), (590, 44)]),
    gpus=st.lists(gpus, max_size=2).map(tuple),
)


def verdicts(**parts):
    values = {
        name: version(value)
        if name not in ("platform", "torch_origin", "arm_variant") and isinstance(value, str)
        else value
        for name, value in parts.items()
    }
    return [(each.cause, each.severity) for each in judge(Stack(**values))]


def on(*capabilities):
    return tuple(Gpu(capability=version(each)) for each in capabilities)


ORIN = {"platform": "linux-aarch64", "torch_origin": "conda-forge", "gpus": on("8.7")}


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({"cuda": "11.8", "gcc": "11.4"}, []),
        ({"cuda": "11.8", "gcc": "12.1"}, [("gcc-too-new", "error")]),
        ({"cuda": "12.9", "gcc": "14.2", "torch": "2.12.0"}, []),
        ({"cuda": "12.9", "gcc": "14.2", "torch": "2.11.0"}, [("gcc-too-new", "error")]),
        ({"cuda": "12.9", "gcc": "14.2", "torch": "2.10.0"}, []),
        ({"torch": "2.5.1", "gcc": "8.5"}, [("gcc-too-old", "error")]),
        ({"cuda": "11.5", "gcc": "11.1"}, []),
        ({"cuda": "11.5", "gcc": "11.4"}, [("nvcc-gcc11-std-function", "error")]),
        ({"cuda": "11.6.124", "gcc": "11.4"}, []),
        ({"cuda": "12.1", "gcc": "12.3", "torch": "2.1.2"}, [("pybind11-nvcc-bug", "error")]),
        ({"cuda": "12.9", "glibc": "2.41"}, [("glibc-too-new", "error")]),
        ({"cuda": "13.1", "glibc": "2.41"}, []),
        ({"cuda": "13.1", "glibc": "2.42"}, [("glibc-too-new", "error")]),
        ({"cuda": "13.0", "torch_cuda": "12.8"}, [("cuda-torch-version-mismatch", "error")]),
        ({"cuda": "12.9", "torch_cuda": "12.8"}, [("cuda-torch-version-mismatch", "warning")]),
        ({"cuda": "11.8", "msvc": "14.39"}, []),
        ({"cuda": "11.8", "msvc": "14.40"}, [("msvc-too-new", "error")]),
        ({"cuda": "12.2", "msvc": "14.40"}, [("msvc-too-new", "error")]),
        ({"cuda": "11.7", "msvc": "14.40"}, [("msvc-too-new", "warning")]),
        ({"cuda": "13.2", "msvc": "14.51"}, []),
        ({"cuda": "11.7", "gpus": on("9.0")}, [("nvcc-too-old-for-gpu", "error")]),
        ({"cuda": "11.7", "gpus": on("8.9")}, [("nvcc-too-old-for-gpu", "warning")]),
        ({"cuda": "13.0", "gpus": on("7.0")}, [("nvcc-dropped-arch", "error")]),
        ({"torch": "2.5.1", "gpus": on("12.0")}, [("torch-too-old-for-gpu", "error")]),
        ({"torch_cuda": "12.6", "torch_origin": "wheel", "gpus": on("12.0")}, [("torch-too-old-for-gpu", "error")]),
        ({"cudnn": "9.11", "gpus": on("6.1", "8.6")}, [("binary-missing-gpu-arch", "error")]),
        ({"cudnn": "9.10.2", "gpus": on("6.1")}, []),
        ({"cuda": "13.0", "driver": "575.51"}, [("driver-too-old", "error")]),
        ({"cuda": "12.9", "driver": "535.54"}, [("driver-too-old", "warning")]),
        ({"torch": "2.1.2", "setuptools": "70.0"}, [("setuptools-pkg-resources", "error")]),
        ({"torch": "2.3.1", "torch_origin": "pytorch", "mkl": "2024.1"}, [("mkl-ijit-symbol", "error")]),
        ({"cuda": "12.9", "driver": "470.57", "driver_cuda": "12.9"}, []),
        ({"cuda": "12.9", "driver": "470.57", "driver_cuda": "11.4"}, [("driver-too-old", "error")]),
        ({"platform": "win-64", "cuda": "12.9", "gpus": on("8.6", "12.0")}, [("cccl-windows-long", "error")]),
        ({"platform": "win-64", "cuda": "12.9", "gpus": on("9.0")}, []),
        ({"platform": "win-64", "cuda": "12.8", "gpus": on("12.0")}, []),
        ({"platform": "linux-64", "cuda": "12.9", "gpus": on("12.0")}, []),
        ({"cuda": "13.3", "torch": "2.11.0"}, [("nvcc-torch-list-header", "error")]),
        ({"cuda": "13.4", "torch": "2.11.0"}, [("nvcc-torch-list-header", "error")]),
        ({"cuda": "13.5", "torch": "2.11.0"}, []),
        ({"cuda": "13.3", "torch": "2.12.0"}, []),
        ({"torch": "2.12.0", "msvc": "14.29"}, [("msvc-too-old", "error")]),
        ({"torch": "2.11.0", "msvc": "14.29"}, []),
        ({"cuda": "13.5", "torch": "2.16.0", "gcc": "16.1", "msvc": "14.51", "gpus": on("10.7")}, []),
        ({"cuda": "13.3", "gpus": on("10.7")}, [("nvcc-too-old-for-gpu", "warning")]),
        ({"torch": "2.17.0"}, [("beyond-tables", "warning")]),
        ({"cuda": "11.8", "gpus": (parse_gpu("9.0a"),)}, [("nvcc-too-old-for-gpu", "error")]),
        ({**ORIN, "torch_cuda": "12.9"}, [("binary-missing-gpu-arch", "error")]),
        ({**ORIN, "torch_cuda": "12.9", "arm_variant": "tegra"}, []),
        ({**ORIN, "torch_cuda": "13.0"}, [("binary-missing-gpu-arch", "warning")]),
        ({**ORIN, "torch_cuda": "12.9", "gpus": on("9.0")}, []),
        ({"cuda": "14.0", "gcc": "17.1"}, [("gcc-too-new", "warning"), ("beyond-tables", "warning")]),
    ],
)
def test_known_limits(parts, expected):
    assert verdicts(**parts) == expected


def test_an_installed_nvcc_outranks_the_tables():
    limits = NvccLimits(gcc_max=(13,), architectures=((12, 0),))
    assert verdicts(cuda="11.8", gcc="13.1", gpus=on("12.0"), nvcc_limits=limits) == []
    assert verdicts(cuda="14.0", gcc="14.1", nvcc_limits=limits)[0] == ("gcc-too-new", "error")


@pytest.mark.parametrize(
    ("cuda", "newest"),
    [("11.3", "14.29"), ("11.8", "14.39"), ("12.3", "14.39"), ("12.4", "14.44"), ("13.1", "14.44"), ("13.2", "14.51")],
)
def test_the_newest_toolset(cuda, newest):
    assert dotted(toolset_range(Stack(platform="win-64", cuda=version(cuda))).high) == newest


def test_windows_flags_go_only_to_the_versions_that_need_them():
    assert windows_flags(Stack(cuda=(11, 8), torch=(2, 3)))[0] == ["-DWIN32_LEAN_AND_MEAN"]
    assert windows_flags(Stack(cuda=(12, 6), torch=(2, 7))) == ([], [])
    assert "/Zc:preprocessor" in windows_flags(Stack(cuda=(13, 2), torch=(2, 12)))[1]


def test_every_row_has_a_source():
    rows = [
        row
        for name in ("cuda", "torch", "msvc")
        for value in table(name).values()
        if isinstance(value, list)
        for row in value
    ]
    assert len(rows) > 50
    assert [row for row in rows if not row.get("source")] == []


def test_nothing_is_said_of_an_unknown_stack():
    assert judge(Stack()) == []


@given(stacks, st.sampled_from(["gcc", "msvc", "glibc", "cudnn", "driver", "gpus"]))
def test_knowing_less_never_adds_an_error(stack, part):
    assert {each.cause for each in errors(judge(replace(stack, **{part: ()})))} <= {each.cause for each in judge(stack)}


@given(stacks)
def test_every_finding_says_what_to_do(stack):
    assert all(each.summary and each.fix and "{" not in each.summary for each in judge(stack))


@given(st.sampled_from(releases()[9:]), st.sampled_from(TORCHES), st.lists(gpus, min_size=1, max_size=3))
def test_the_architecture_list_is_one_that_nvcc_and_torch_accept(cuda, torch, targets):
    stack = Stack(cuda=cuda, torch=torch, gpus=tuple(targets))
    listed = architectures.architecture_list(stack)
    assert not list(architectures.toolchain_targets_gpus(replace(stack, gpus=on(*map(dotted, listed)))))
    if not errors(architectures.toolchain_targets_gpus(stack)) and (10, 7) not in [each.capability for each in targets]:
        assert all(architectures.covered(gpu, listed) for gpu in targets)


@given(st.sampled_from(releases()[9:]), st.sampled_from(TORCHES), st.sampled_from(known_toolsets()))
def test_no_toolset_in_the_range_is_refused(cuda, torch, toolset):
    stack = Stack(platform="win-64", cuda=cuda, torch=torch)
    refused = any(each.cause.startswith("msvc") for each in judge(replace(stack, msvc=toolset)))
    assert (toolset in toolset_range(stack)) != refused


@given(*[st.lists(st.integers(0, 20), min_size=1, max_size=3).map(tuple)] * 2)
def test_a_span_holds_everything_that_begins_with_its_ends(end, rest):
    assert (*end, *rest) in Span(end, end)
    assert (*end[:-1], end[-1] + 1) not in Span(high=end)


@pytest.mark.parametrize(
    ("names", "capability"),
    [
        (
            [
                "RTX 5090",
                "RTX PRO 1000 Blackwell",
                "RTX PRO 500",
                "rtx5070ti",
                "RTX PRO 6000 Blackwell",
                "sm_120",
                "120",
                "12.0",
            ],
            "12.0",
        ),
        (
            [
                "NVIDIA GeForce RTX 4060 Laptop GPU",
                "RTX 6000 Ada",
                "RTX 2000 Ada Generation",
                "L40S",
                "RTX 2000E Ada",
                "NVIDIA L2",
                "4090",
            ],
            "8.9",
        ),
        (["RTX A6000", "rtxa4000", "A10G", "3080 Ti", "sm86", "compute_86", "8,6", "8.6+PTX"], "8.6"),
        (["A100-SXM4-80GB", "a30"], "8.0"),
        (["Quadro RTX 5000", "Tesla T4", "T550 Laptop GPU", "GeForce MX450", "GTX 1660 Super", "RTX 2080 Ti"], "7.5"),
        (["NVIDIA H100 80GB HBM3", "GH200", "9.0a"], "9.0"),
        (["Tesla V100S-PCIE-32GB", "V100S"], "7.0"),
        (["GTX 1080 Ti", "TITAN X (Pascal)", "P40"], "6.1"),
        (["GTX 960M", "GeForce GTX 950M", "940MX"], "5.0"),
        (["GTX 960", "GTX 965M", "GTX 980M"], "5.2"),
    ],
)
def test_gpu_names(names, capability):
    assert {name: dotted(parse_gpu(name).capability) for name in names} == dict.fromkeys(names, capability)


@pytest.mark.parametrize("name", ["RTX 6000", "titan x", "Radeon RX 7900", "8.5", "", "RTX 50900", "999"])
def test_an_unknown_or_ambiguous_gpu_is_not_guessed(name):
    with pytest.raises(ValueError, match=r"share|neither|is 5\.2"):
        parse_gpu(name)


def test_a_suffix_is_kept_or_refused():
    asked = tuple(map(parse_gpu, ["12.0", "sm_90a", "12.0+ptx", "9.0"]))
    assert architectures.architecture_entries(Stack(cuda=(12, 9), gpus=asked)) == ["9.0", "9.0a", "12.0+PTX"]
    for text in ("12.0f", "8.6a"):
        with pytest.raises(ValueError, match="that ends in"):
            parse_gpu(text)


@given(st.builds(Architecture, st.sampled_from(architectures.known_capabilities()), st.booleans(), st.booleans()), gpus)
def test_an_entry_reads_back_and_serves_no_older_gpu(entry, gpu):
    assert Architecture.parse(str(entry)) == entry
    assert entry.serves(Gpu(capability=entry.capability))
    if gpu.capability < entry.capability or (entry.specific and gpu.capability != entry.capability):
        assert not entry.serves(gpu)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({"torch": (2, 9, 1)}, ("2.9.1", "12.8", True)),
        ({"torch": (2, 5, 1), "gpus": on("12.0")}, ("2.16", "13.2", True)),
        ({"torch": (2, 5, 1), "gpus": on("12.0"), "driver_cuda": (12, 8)}, ("2.10", "12.8", True)),
        ({"torch": (2, 11, 0), "gpus": on("6.1")}, ("2.11.0", "12.6", False)),
        ({"torch": (2, 8, 0), "gpus": on("12.0"), "platform": "win-64"}, ("2.8.0", "12.8", False)),
        ({"python": (3, 10, 4)}, ("2.14", "13.0", True)),
        ({"python": (3, 15, 0)}, ("2.16", "13.2", True)),
        ({"torch": (2, 5, 1), "python": (3, 13, 1)}, ("2.5.1", "12.4", True)),
        ({"torch": (2, 1, 2), "python": (3, 11, 9)}, ("2.16", "13.2", True)),
    ],
)
def test_the_wheel_that_is_suggested_suits_the_machine(parts, expected):
    wheel = fitting_wheel(Stack(**{"platform": "linux-64", "python": (3, 12, 1), **parts}))
    assert (dotted(wheel.torch), dotted(wheel.cuda), wheel.on_default_index) == expected


def test_torch_2_1_is_not_expected_for_python_3_12():
    pythons = {known.torch: known.pythons for known in known_wheels()}
    assert (3, 12) not in pythons[2, 1, 2] and (3, 12) in pythons[2, 2, 0]


def packages(**changes):
    names = ("cuda-nvcc", "cuda-cudart-dev", "cuda-cccl", "libcublas-dev", "libcusparse-dev", "libcusolver-dev")
    versions = dict.fromkeys(names, "12.1.1") | {"cudnn": "9.1", "ninja": "1", "gxx_linux-64": "11.4"}
    versions |= {"pytorch": "2.5.1 cuda121_py312", "cuda-cccl-impl": "2.0.1"} | changes
    split = {name: text.partition(" ") for name, text in versions.items() if text}
    return {name: Package(name=name, version=parts[0], build=parts[2]) for name, parts in split.items()}


@pytest.mark.parametrize(
    ("changes", "wheels", "causes"),
    [
        ({}, {}, []),
        ({"pytorch": "2.5.1 cpu_mkl_py312"}, {}, ["torch-cpu-only"]),
        ({"pytorch": "2.5.1 py3.12_cpu_0"}, {}, ["torch-cpu-only"]),
        ({"pytorch": "2.3.1 py3.11_cuda11.8_cudnn8_0"}, {}, ["cuda-torch-version-mismatch"]),
        ({"cuda-cccl": "13.1.115"}, {}, ["mixed-toolkit"]),
        ({"cuda-nvcc": ""}, {}, ["cuda-toolkit-not-found"]),
        ({"libcusolver-dev": ""}, {}, ["cuda-dev-headers-missing"]),
        ({"vs2019_win-64": "19.29"}, {}, ["msvc-activation-package"]),
        ({}, {"torch": "2.6.0"}, ["binary-torch-mismatch"]),
    ],
)
def test_the_packages_of_a_lock(changes, wheels, causes):
    assert [each.cause for each in judge_packages(packages(**changes), wheels, Stack(platform="linux-64"))] == causes
