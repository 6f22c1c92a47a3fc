from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from provisioner.checks.gcc import check as check_gcc
from provisioner.checks.gpus import parse_list
from provisioner.checks.report import anonymise
from provisioner.checks.windows import check as check_windows
from provisioner.machine.compilers import HostCompiler
from provisioner.machine.cuda import parse_limits
from provisioner.machine.headers import Located, newest_glibcxx
from provisioner.machine.python import Python
from provisioner.machine.survey import BuildTools, Machine
from provisioner.machine.torch import Torch
from provisioner.portable.visual_studio import Instance, Sdk, Toolset
from provisioner.rules.stack import NvccLimits, Stack
from provisioner.rules.versions import Span, dotted

CL = HostCompiler(name="cl", path="cl.exe", kind="msvc", version=(14, 39), target="x64")
STUDIO = Instance("C:/VS", "Visual Studio 2022", 2022, (Toolset("14.44.35207", ""), Toolset("14.39.33519", "")))
PROMPT = {"VSCMD_ARG_TGT_ARCH": "x64", "INCLUDE": "C:/VS/include", "DISTUTILS_USE_SDK": "1"}
SDK = Sdk("10.0.26100.0", "C:/Kits")


def windows(environ=PROMPT, headers=("cstddef", "corecrt.h"), cuda=(12, 1), torch=(2, 5), folder="C:/w", **tools):
    machine = Machine(
        platform="win-64",
        python=Python(executable=Path("python.exe"), environ=environ),
        tools=BuildTools(**{"host": CL, "studios": (STUDIO,), "sdks": (SDK,), **tools}),
        files={name: Located(folder="C:/VS", searched=True) for name in headers},
        folder=folder,
    )
    return list(check_windows(machine, Stack(platform="win-64", cuda=cuda, torch=torch)))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"host": HostCompiler(name="cl"), "environ": {}, "headers": ()}, ["error cl-not-on-path"]),
        ({"host": HostCompiler(name="cl"), "environ": {}, "headers": (), "studios": ()}, ["error msvc-missing"]),
        ({"environ": {"DISTUTILS_USE_SDK": "1"}, "headers": ()}, ["error msvc-env-not-activated"]),
        ({"environ": {}, "headers": (), "studios": ()}, ["error msvc-env-not-activated"]),
        ({"environ": {}, "headers": ()}, ["warning msvc-env-not-activated"]),
        ({"environ": {"VSCMD_ARG_TGT_ARCH": "x64"}}, ["error distutils-use-sdk"]),
        ({"environ": PROMPT | {"VSCMD_ARG_TGT_ARCH": "x86"}}, ["error msvc-x86-shell"]),
        ({"headers": ("cstddef",), "sdks": ()}, ["error windows-sdk-missing"]),
        ({"host": replace(CL, translated=True)}, ["warning msvc-output-encoding"]),
        ({"cuda": (11, 8)}, ["warning windows-small-macro"]),
        ({"cuda": (11, 8), "environ": PROMPT | {"CL": "/DWIN32_LEAN_AND_MEAN"}}, []),
        ({"cuda": (13, 2)}, ["warning msvc-traditional-preprocessor"]),
        ({"cuda": (12, 8), "torch": (2, 9)}, ["warning torch-header-ambiguous-std"]),
        ({"folder": "C:/" + "long" * 30}, ["warning path-too-long"]),
        ({"environ": PROMPT | {"TEMP": "C:/" + "long" * 30}}, ["warning path-too-long"]),
    ],
)
def test_windows(changes, expected):
    assert [f"{each.severity} {each.cause}" for each in windows(**changes)] == expected


def test_a_fix_is_spelled_for_the_users_shell():
    prompt = {"VSCMD_ARG_TGT_ARCH": "x64", "PSMODULEPATH": "C:/modules"}
    assert windows(prompt)[0].fix == "$env:DISTUTILS_USE_SDK = '1'"
    assert windows(prompt | {"PROMPT": "$P$G"})[0].fix == 'set "DISTUTILS_USE_SDK=1"'


def test_the_fix_activates_a_toolset_that_nvcc_accepts():
    (finding,) = windows({}, (), host=HostCompiler(name="cl"))
    assert "-vcvars_ver=14.39" in finding.fix


@pytest.mark.parametrize(("loaded", "expected"), [(29, ["libstdcxx-too-old"]), (30, []), (33, [])])
def test_the_compilers_library_against_the_one_that_python_loads(tmp_path, loaded, expected):
    for number in (30, loaded):
        (tmp_path / str(number)).write_bytes(b"\xff\0GLIBCXX_3.4.9\0GLIBCXX_3.4.%d\0GLIBCXX_DEBUG\0" % number)
    gcc = HostCompiler(name="gcc", path="gcc")
    machine = Machine(
        platform="linux-64",
        python=Python(executable=Path("python"), torch=Torch(folder=tmp_path)),
        tools=BuildTools(cxx=gcc, host=gcc),
        glibcxx=(newest_glibcxx(tmp_path / "30"), newest_glibcxx(tmp_path / str(loaded))),
    )
    assert [each.cause for each in check_gcc(machine, Stack())] == expected


def test_nvccs_own_limits():
    header = "#if __GNUC__ > 11\r\n#endif /* __GNUC__ > 99 */\r\n#if _MSC_VER < 1910 || _MSC_VER >= 1940\r\n"
    assert parse_limits(header, "compute_90\r\ncompute_100\r\ncompute_90a\r\n") == NvccLimits(
        gcc_max=(11,), msvc=Span((14, 10), (14, 39)), architectures=((9, 0), (10, 0))
    )
    assert parse_limits("", "nvcc fatal : Unknown option 'compute_90'") == NvccLimits()


@given(
    st.lists(st.tuples(st.tuples(st.integers(1, 15), st.integers(0, 9)), st.booleans()), min_size=1),
    st.sampled_from("; "),
)
def test_an_architecture_list_reads_back(items, separator):
    listed = parse_list(separator.join(dotted(capability) + "+PTX" * ptx for capability, ptx in items))
    assert [(entry.capability, entry.ptx) for entry in listed.entries] == items


@pytest.mark.parametrize("text", ["86", "sm_86", "8.6;", "8.6  9.0", '"8.6"', "8.6+ptx", "8.6,9.0", "12.0f"])
def test_lists_that_torch_refuses(text):
    assert parse_list(text).refused


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/data/ann/env and /data/anne", "~/env and /data/anne"),
        ("/home/bob/cuda:/home/eve or /opt", "/home/<user>/cuda:/home/<user> or /opt"),
        ("--api-key=k1 -Dpassword=k2", "--api-key=*** -Dpassword=***"),
        (r"C:\Users\Ann Lee\x c:/users/ANNLEE~1/y", r"C:\Users\<user>\x c:/users/<user>/y"),
        ("/mnt/c/Users/Bob/x", "/mnt/c/Users/<user>/x"),
        ("/tmp/torchinductor_ann on node17 cannot", "/tmp/torchinductor_<user> on <user> cannot"),
        ("-DKEY=abcdef123 /usr/local/cuda", "-DKEY=*** /usr/local/cuda"),
    ],
)
def test_names_and_secrets_are_removed(text, expected):
    assert (
        anonymise(text, {"HOME": "/data/ann/", "USER": "ann", "HF_TOKEN": "abcdef123"}, ["node17", "cuda"]) == expected
    )


@given(st.text("abcxyzéł.", min_size=5, max_size=12), st.sampled_from(["/{}/", "\\{}\\", "-{}_", " {} "]))
def test_an_accounts_name_never_survives(name, place):
    assert name not in anonymise(place.format(name), {"LOGNAME": name})
