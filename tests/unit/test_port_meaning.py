"""A ported source does what it did before: both are compiled and run."""

import os
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from provisioner.port.plan import plan_port
from tests.support.cli import linux_only
from tests.support.porting import LINUX, WINDOWS, ported, ported_tree
from tests.support.trees import write_tree

NVCC = shutil.which("nvcc") or shutil.which("nvcc", path=f"{os.environ.get('PROVISION_TEST_CUDA13')}/bin")

pytestmark = [linux_only, pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")]

MACROS = """
extern "C" int puts(const char*);
#define STR(x) #x
#define XSTR(x) STR(x)
#define CAT_(a, b) a##b
#define CAT(a, b) CAT_(a, b)
#define REG(T) puts(sizeof(T) ? #T : "")
#define ALIAS REG
#define LATE(T) REG(T)
#define SECOND(a, b) (void)sizeof(a), puts(#b)
#define ALL(...) puts(#__VA_ARGS__)
#define MAKE(T) puts(T(3) + T{4} == 7 ? "7" : "")
#define OP(name, sign) int op_##name = 6 sign 3
#define SHOW(condition) puts((condition) ? #condition : "no")
"""
STDINT = "typedef unsigned long uint64_t; typedef unsigned short uint16_t; typedef long int64_t;"
ISO646 = "#define and &&\n#define or ||\n#define not !\n"


def output(root, *flags):
    subprocess.run(["g++", "-w", *flags, "op.cpp", "-o", "op"], cwd=root, check=True)
    return subprocess.run([root / "op"], capture_output=True, check=True).stdout


@pytest.mark.parametrize("use", ["Py_STRINGIFY(uint)", "__stringify(uint)", "DIGRAPH(uint)"])
def test_a_word_stays_in_a_librarys_stringifying_macro_and_after_a_digraph(tmp_path, use):
    write_tree(tmp_path, {"op.cpp": f"#define DIGRAPH(x) %:x\nconst char* name = {use};\n"})
    assert use.encode() not in b"".join(
        line for line in plan_port(tmp_path, WINDOWS).diff().splitlines() if line[:1] == b"-"
    )


def test_a_check_that_quotes_its_call_reports_the_call_that_ran_and_is_listed(tmp_path):
    source = f"{MACROS}int f(int n) {{ return n; }}\nint main() {{\nSHOW(f(sizeof(long)));\n}}\n"
    write_tree(tmp_path, {"op.cpp": source, "use.cpp": "auto p = t.data_ptr<long>();"})
    plan = plan_port(tmp_path, WINDOWS)
    assert b"SHOW(f(sizeof(int64_t)))" in plan.files["op.cpp"].data
    assert [finding.cause for finding in plan.findings] == ["port-changes-text"]


def test_windows_edits_keep_strings_and_pasted_names(tmp_path):
    statements = [
        "REG(uint); REG(ushort); REG(const ulong*); ALIAS(uint); LATE(uint); SECOND(uint, uint); ALL(int, uint, and)",
        "puts(STR(and)); puts(XSTR(not)); puts(XSTR(NUMBER)); SHOW(1 and not 0); EACH(REG)",
        'OP(and, &); OP(or, |); int CAT(v_, NUMBER) = op_and + op_or; puts(v_uint == 9 ? "9" : "")',
        'MAKE(uint); MAKE(ushort); ::uint a = uint{3} + ushort{1}; NUMBER b = TWICE(a); puts(b == 8 ? "8" : "")',
    ]
    own = "#define NUMBER uint\n#define EACH(X) X(uint); X(const uint*)\n#define TWICE(uint) unsigned(uint * 2)\n"
    source = f'#include "macros.h"\n{own}#if 0 or 1\nint main() {{\n{";".join(statements)};\n}}\n#endif\n'
    files = {"op.cpp": source, "macros.h": MACROS}
    before = output(write_tree(tmp_path / "old", files), "-include", "sys/types.h")
    assert not plan_port(write_tree(tmp_path / "new", files), WINDOWS).findings
    ported_tree(tmp_path / "new", files, WINDOWS)
    assert output(tmp_path / "new", "-include", "sys/types.h") == before
    # As cl sees it: none of glibc's types, and no operators that are words.
    system = write_tree(tmp_path / "system", {"stdint.h": STDINT, "iso646.h": ISO646})
    like_cl = output(tmp_path / "new", "-nostdinc", f"-I{system}", "-fno-operator-names")
    assert like_cl.replace(b"!", b"not") == before


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["{}", "#x", "x", "v_##x", "x##2", "x, #x"]), min_size=1, max_size=3),
    st.sampled_from(["uint", "and", "long", "ushort", "cudaThreadExit"]),
)
def test_no_chain_of_macros_changes_a_string_or_a_name(tmp_path_factory, bodies, word):
    def spelled():
        words = subprocess.run(["g++", "-E", "-P", "op.cpp"], cwd=root, capture_output=True, text=True).stdout.split()
        return [each for each in words if each.startswith(('"', "v_")) or each.rstrip(",").endswith("2")]

    lines = [f"#define M{at}(x) {body.format(f'M{at + 1}(x)')}" for at, body in enumerate(bodies)]
    source = "\n".join([*lines, f"M0({word})", "t.data_ptr<long>();"])
    root = write_tree(tmp_path_factory.mktemp("chain"), {"op.cpp": source, "stdint.h": ""})
    before = spelled()
    ported(root, source, WINDOWS, "op.cpp")
    assert spelled() == before


@pytest.mark.skipif(not NVCC, reason="needs nvcc")
def test_a_removed_call_is_defined_where_a_macro_quotes_it(tmp_path):
    source = "#define TRACE(call) (call, #call)\nconst char* f() { return TRACE(cudaThreadSynchronize()); }\n"
    ported(tmp_path, source)
    text = subprocess.run([NVCC, "-E", "op.cu"], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert '(cudaDeviceSynchronize(), "cudaThreadSynchronize()")' in text


@pytest.mark.parametrize(
    ("code", "stack"),
    [
        ("#define RUN(T) run_##T(x.data_ptr<T>())\nRUN(long); std::vector<long>\nsizes; y.view(sizes);", WINDOWS),
        ("#define U(T) unsigned T* p\nU(long); std::vector<long>\nsizes; y.view(sizes);", WINDOWS),
        ("#define NAMED(op) f(#op, op())\nNAMED(cub::Sum);", LINUX),
        ("#pragma once\nusing cub::Sum;", LINUX),
    ],
)
def test_what_cannot_keep_its_meaning_is_listed(tmp_path, code, stack):
    plan = plan_port(write_tree(tmp_path, {"op.cu": code}), stack)
    assert [finding.summary[:8] for finding in plan.findings] == ["op.cu:2:"]
    assert code.splitlines()[1].split(";")[0] in ported(tmp_path, code, stack)


def test_a_long_that_has_to_stay_stops_the_build_even_in_a_macro(tmp_path):
    code = "#define SIZE(T) note(#T, sizeof(T))\n#define ALL SIZE(long)\nALL; x.data_ptr<long>();"
    files = {"op.cu": code, "setup.py": 'CUDAExtension("torch_op", ["op.cu"])'}
    assert [finding.severity for finding in plan_port(write_tree(tmp_path, files), WINDOWS).findings] == ["error"]


def test_a_call_in_a_checks_message_is_ported_and_listed(tmp_path):
    code = "#define CHECK(call) check(call, #call)\nCHECK(copy(x.data_ptr<long>(), n * sizeof(long)));"
    [finding] = plan_port(write_tree(tmp_path, {"op.cu": code}), WINDOWS).findings
    assert (finding.severity, finding.summary[:8]) == ("warning", "op.cu:2:")
    assert ported(tmp_path, code, WINDOWS).endswith(code.replace("long", "int64_t"))


def test_in_c_the_operators_words_are_names(tmp_path):
    assert ported_tree(tmp_path, {"a.c": '#include "a.h"\nint or = 1;', "a.h": "int not(int and);"}, WINDOWS) == {}


def test_a_format_stays_a_format(tmp_path):
    assert 'TH_FORMAT_CHECK(false, "over 100%%");' in ported(tmp_path, 'THError("over 100%%");')
