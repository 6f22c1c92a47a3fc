from dataclasses import replace

import pytest

from provisioner.port.needs import scan
from provisioner.port.plan import plan_port
from provisioner.port.table import rules
from provisioner.rules.stack import Stack
from tests.support import old_sources
from tests.support.porting import LINUX, WINDOWS, ported, ported_tree
from tests.support.scanning import EXTENSION, brief
from tests.support.trees import write_tree

LAMBDA = ', "f", [&] { g(y.type(), 1); });'


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("x.type()", "x.scalar_type()"),
        ("\n  xs[0] /* first */\n  .type( )", "\n  xs[0] /* first */\n  .scalar_type( )"),
        ("at::kHalf, (p->type())", "at::kHalf, (p->scalar_type())"),
        ("c ? a.type() : b.type()", "c ? a.scalar_type() : b.scalar_type()"),
        ("x.type().scalarType()", "x.type().scalarType()"),
        ("pick(x.type(), 1)", "pick(x.type(), 1)"),
    ],
)
def test_the_type_of_a_dispatch(tmp_path, old, new):
    assert ported(tmp_path, f"AT_DISPATCH_ALL_TYPES({old}{LAMBDA}") == f"AT_DISPATCH_ALL_TYPES({new}{LAMBDA}"


def test_a_variable_is_followed_however_far_its_declaration_is(tmp_path):
    assert "t.scalarType()" in ported(tmp_path, f"auto t = x.type(); {'f();' * 500} AT_DISPATCH_ALL_TYPES(t{LAMBDA}")


def test_a_variable_is_converted_only_where_it_holds_the_old_type(tmp_path):
    use = f"AT_DISPATCH_ALL_TYPES(t{LAMBDA}"
    old, other = f"void f() {{ auto t = x.type(); {use} }}\n", f"void g(at::ScalarType t) {{ {use} }}\n"
    assert ported(tmp_path, old + other) == old.replace("(t,", "(t.scalarType(),") + other


@pytest.mark.parametrize(
    ("body", "changes"),
    [
        ("const auto& t = TYPE; switch (::detail::scalar_type(t)) {}", True),
        ('AT_DISPATCH_ALL_TYPES(TYPE, "f", F)', True),
        ('check(TYPE.is_cuda()); AT_DISPATCH_ALL_TYPES(TYPE, "f", F)', False),
        ("switch (TYPE.scalarType()) {}", False),
    ],
)
def test_the_projects_own_dispatch_macro(tmp_path, body, changes):
    files = {"d.h": f"#define RUN(N, TYPE, F) {body}\n", "op.cu": '#include "d.h"\nRUN(a.type(), x.type(), f);'}
    expected = {"op.cu": '#include "d.h"\nRUN(a.type(), x.scalar_type(), f);'}
    assert ported_tree(tmp_path, files) == (expected if changes else {})


def test_comments_and_line_breaks_inside_an_edit_stay(tmp_path):
    old = "#include <THC/THC.h> // old\np = THCudaMalloc(state, // bytes\n  THCCeilDiv(n, 8));\n"
    assert ported(tmp_path, old) == (
        "#include <ATen/cuda/CUDAContext.h> // old\n#include <c10/cuda/CUDACachingAllocator.h>\n"
        "#include <ATen/ceil_div.h>\np = c10::cuda::CUDACachingAllocator::raw_alloc(// bytes\n  at::ceil_div(n, 8));\n"
    )


@pytest.mark.parametrize(
    "code",
    [
        '// AT_CHECK(x);\n/* THCudaCheck(e); */ puts("AT_CHECK"); auto s = R"x(\nAT_CHECK(y);\n)x";',
        "logger.AT_CHECK(x); mine::THCCeilDiv(a, b); MY_##AT_CHECK;",
        "#if TORCH_VERSION_MAJOR < 2\nAT_CHECK(x);\n#endif",
        "#ifdef OLD_API\nAT_CHECK(x);\n#endif",
        "#ifdef AT_CHECK\nAT_CHECK(x);\n#else\nTORCH_CHECK(x);\n#endif",
        "#if __has_include(<THC/THC.h>)\n#include <THC/THC.h>\n#endif",
        "#if CUDART_VERSION / 1000 < 13\ncudaThreadSynchronize();\n#endif",
        "#ifdef _WIN32\nAT_CHECK(x);\n#endif",
        "#if 0\nAT_CHECK(x);\n#endif",
        "#define AT_CHECK(x) assert(x)\nAT_CHECK(x);",
        "template <class T> T THCCeilDiv(T a, T b) { return a / b; }\nint n = THCCeilDiv(1, 2);",
        "#include <glog/logging.h>\n#include <torch/extension.h>\nCHECK_EQ(a, b);",
        "#include <THC/THCAtomics.cuh>",
        "#include CHOSEN_HEADER\nCHECK_EQ(a, b);",
        "#include <torch/extension.h>\nuint32_t n; float far = FLT_MAX;",
        "#if __CUDA_ARCH__ < 600\n__device__ double atomicAdd(double* a, double b) { return 0; }\n#endif",
        "namespace own {\n__device__ double atomicAdd(double* a, double b) { return 0; }\n}",
        "__device__ double atomicAdd(double* a, double b) { return *a += 2 * b; }",
        "long* p = x.data_ptr<long>(); uint n = M_PI;",
    ],
)
def test_what_stays(tmp_path, code):
    assert ported(tmp_path, code) == code


@pytest.mark.parametrize(
    "user",
    [
        {"a.cu": '#ifdef WITH_MUSA\n#include "helper.h"\n#endif'},
        {"a.cu": '#if TORCH_VERSION_MAJOR < 2\n#include "all.h"\n#endif', "all.h": '#include "helper.h"'},
        {"a.mu": '#include "helper.h"'},
        {"rocm/a.cpp": '#include "../helper.h"'},
        {"a.cpp": '#include <hip/hip_runtime.h>\n#include "helper.h"'},
        {"helper.h": "#include <THC/THCAtomics.muh>\nAT_CHECK(x);"},
        {"helper.h": "#if OWN\n#include <THC/THCAtomics.muh>\n#endif"},
    ],
)
def test_a_header_that_no_cuda_build_reads_stays(tmp_path, user):
    files = {"helper.h": "#include <THC/THC.h>\nAT_CHECK(x);"} | user
    assert ported_tree(tmp_path, files) == {}
    assert scan(tmp_path) == []
    if "helper.h" not in user:
        assert list(ported_tree(tmp_path, {"b.cu": '#include "helper.h"'})) == ["helper.h"]


def test_a_dropped_statement_does_not_hand_its_if_to_the_next(tmp_path):
    assert ported(tmp_path, "if (m) THCState *s = at::globalContext().lazyInitCUDA();\na++;") == "if (m) ;\na++;"


def test_no_cxx_is_written_into_c(tmp_path):
    files = {"a.c": "#include <THC/THC.h>", "build.py": "import torch.utils.ffi\nsources = ['a.c']", "setup.py": ""}
    plan = plan_port(write_tree(tmp_path, files), LINUX)
    assert not plan.edits
    assert [finding.severity for finding in plan.findings] == ["error", "error"]


def test_a_switch_that_is_not_about_versions_is_ported_but_sets_no_need(tmp_path):
    code = "#ifdef DEBUG\nAT_CHECK(x);\n#endif"
    assert scan(write_tree(tmp_path, {"op.cu": code})) == []
    assert "TORCH_CHECK" in ported(tmp_path, code)


def test_rules_and_guards_follow_the_stack(tmp_path):
    code = "#if TORCH_VERSION_MAJOR == 1\nAT_CHECK(x); THCudaCheck(e); cudaThreadExit();\n#endif"
    assert ported(tmp_path, code, replace(LINUX, torch=(1, 8), cuda=(11, 8))) == code.replace("AT_", "TORCH_")


def test_torch_may_come_through_a_header(tmp_path):
    files = {
        "all.h": "#include <torch/all.h>",
        "a.cu": '#include MORE\n#include "all.h"\nCHECK_EQ(THCCeilDiv(a, 2), b);',
    }
    assert "TORCH_CHECK_EQ(at::ceil_div" in ported_tree(tmp_path, files)["a.cu"]


def test_a_definition_counts_for_the_files_that_see_it(tmp_path):
    files = {"own.h": "#define AT_CHECK(x) x\n", "a.cu": '#include "own.h"\nAT_CHECK(1);', "b.cu": "AT_CHECK(1);"}
    assert ported_tree(tmp_path, files) == {"b.cu": "TORCH_CHECK(1);"}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("// licence\n", "float f() { return FLT_MAX; }"),
        ("#ifndef A_H\n#define A_H\n", "float f = FLT_MAX;\n#include <map>\n#endif"),
        ("#include <vector>\n", "#ifdef FAST\n#include <map>\n#endif\nfloat f = FLT_MAX;"),
        ("#include <vector>\n", "namespace n {\n#include <map>\nfloat f = FLT_MAX;\n}"),
    ],
)
def test_where_an_include_goes(tmp_path, before, after):
    assert ported(tmp_path, before + after) == f"{before}#include <cfloat>\n{after}"


def test_a_header_gets_an_include_only_if_a_compile_lacks_it(tmp_path):
    header = "#include <vector>\nuint32_t size();\n"
    assert ported_tree(tmp_path, {"a.h": header, "a.cpp": '#include <cstdint>\n#include "a.h"'}) == {}
    assert ported_tree(tmp_path, {"b.cu": '#include "a.h"'}) == {
        "a.h": header.replace("\nu", "\n#include <cstdint>\nu")
    }
    assert "<stdint.h>" in ported_tree(tmp_path, {"a.h": header, "c.c": '#include "a.h"'})["a.h"]


def test_on_windows_long_changes_wherever_a_pointer_can_reach(tmp_path):
    kept = "long long a; unsigned long* b; long double* c; long n = (long)x; long unsigned* d;\n"
    kept += "#ifdef _WIN32\nlong* counter;\n#endif\n"
    changed = "void f(const long* p) { long got; copy(&got, p, sizeof(long)); std::vector<long> v; long s[2]; }"
    changed += "long g(long, long); long h(long k = 1) { long z; z = *p; long y = z + (long)p[0]; }"
    assert ported_tree(tmp_path, {"k.cu": kept + changed}, WINDOWS) == {}
    result = ported_tree(tmp_path, {"a.cpp": "f(x.data_ptr<long int>());"}, WINDOWS)
    assert result["k.cu"] == f"#include <stdint.h>\n{kept}{changed.replace('long', 'int64_t')}"
    assert result["a.cpp"].endswith("f(x.data_ptr<int64_t>());")


def test_two_rules_on_one_name(tmp_path):
    result = ported(tmp_path, "#include <ATen/ATen.h>\ndim3 g(std::min(THCCeilDiv(x.numel(), 512L), 4096L));", WINDOWS)
    assert result.endswith("g(std::min<int64_t>(at::ceil_div<int64_t>(x.numel(), 512L), 4096L));")


@pytest.mark.parametrize(
    "code",
    [
        "typedef unsigned int uint;\nuint a;",
        "using ushort = unsigned short;\nushort a; glm::uint b;",
        "#ifndef _WIN32\nuint a = M_PI;\n#endif",
        "#ifndef M_PI\n#define M_PI 3.14\n#endif\ndouble a = M_PI;",
        "#define _USE_MATH_DEFINES\n#include <cmath>\ndouble a = M_PI;",
    ],
)
def test_what_stays_on_windows(tmp_path, code):
    assert ported(tmp_path, code, WINDOWS, "op.cpp") == code


def test_every_edit_of_sources_has_an_example_that_is_compiled():
    groups = (old_sources.TORCH, old_sources.TORCH_HEADERS, old_sources.CUDA_12, old_sources.CUDA_13)
    in_scripts = ("standard", "host-flags", "architectures", "gpu-test", "exec-locals", "module")
    editing = {rule.id for rule in rules() if rule.kind not in in_scripts and (rule.edits or rule.kind == "implied")}
    assert editing <= set(old_sources.WINDOWS).union(*groups)


def test_a_need_is_liftable_only_if_every_place_has_an_edit(tmp_path):
    [need] = scan(write_tree(tmp_path, {"a.cu": "#include <THC/THC.h>\n"}))
    assert need.liftable
    [need] = scan(write_tree(tmp_path, {"b.cu": "\nTHCudaTensor* x;"}))
    assert (need.liftable, need.path, need.line) == (False, "b.cu", 2)


def test_what_has_no_safe_edit_is_an_error_only_where_it_is_built(tmp_path):
    texture = "\ntexture<float, 2> image;\n"
    files = {"setup.py": f'{EXTENSION}CUDAExtension("x", ["a.cu"])', "a.cu": '#include "a.h"', "a.h": texture}
    found = plan_port(write_tree(tmp_path, files | {"unused.cu": texture + "THCudaTensor* x;"}), LINUX).findings
    assert [(finding.severity, finding.summary.split(": ")[0]) for finding in found] == [
        ("error", "a.h:2"),
        ("warning", "unused.cu:2"),
        ("warning", "unused.cu:3"),
    ]
    assert "texture object" in found[0].fix
    assert list(map(brief, scan(tmp_path))) == ["cuda 11.8 or older"]


def test_extensions_are_ported_wherever_they_lie_and_libraries_are_not(tmp_path):
    old = "AT_CHECK(x);"
    files = {"setup.py": EXTENSION, "a.cu": '#include "util.h"\n#include <cutlass/c.h>', "external/util.h": old}
    files |= {"third_party/knn/setup.py": EXTENSION, "third_party/knn/k.cu": old, "third_party/cutlass/c.h": old}
    assert set(ported_tree(tmp_path, files)) == {"external/util.h", "third_party/knn/k.cu"}


def test_advice_is_given_only_where_an_edit_mends_something(tmp_path):
    write_tree(tmp_path, {"setup.py": f'{EXTENSION}CUDAExtension(extra_compile_args=["-O3"])'})
    assert plan_port(tmp_path, WINDOWS).edits and not plan_port(tmp_path, WINDOWS).advice("again")
    [advice] = plan_port(write_tree(tmp_path, {"a.cu": "AT_CHECK(x);"}), WINDOWS).advice("again")
    assert advice.fix == "again" and advice.evidence.startswith("a.cu:1: ")


def test_a_removed_name_is_listed_only_where_it_is_the_librarys(tmp_path):
    code = "int f() { return CUB_MAX(1, 2) + cub::IADD3(1, 2, 3); }\nint g = mine::IADD3() + IADD3() + x.CUB_MIN;"
    write_tree(tmp_path, {"a.cu": code, "b.cu": "#define CUB_MIN(a, b) a\nint h() { return CUB_MIN(1, 2); }"})
    [finding] = plan_port(tmp_path, Stack(platform="linux-64", cuda=(13, 0))).findings
    assert (finding.severity, finding.summary) == ("warning", "a.cu:1: CUDA 13.0 no longer has CUB_MAX")
    assert not plan_port(tmp_path, Stack(platform="linux-64", cuda=(12, 9))).findings


@pytest.mark.parametrize(
    ("body", "changes"), [("return {x, y};", True), ("return {y, x};", False), ("return {-x, y};", False)]
)
def test_only_a_true_copy_of_a_vector_maker_gives_way_to_cudas(tmp_path, body, changes):
    code = f"#include <ATen/ATen.h>\ninline int2 make_int2(const int& x, const int& y) {{ {body} }}"
    assert ("template <typename = void> inline int2" in ported(tmp_path, code)) == changes


def test_numpys_distutils_needs_an_older_python_and_is_listed(tmp_path):
    write_tree(tmp_path, {"setup.py": "import numpy.distutils.system_info\n"})
    assert [(need.subject, str(need.allowed.high)) for need in scan(tmp_path)] == [("python", "(3, 11)")]
    [finding] = plan_port(tmp_path, Stack(python=(3, 12))).findings
    assert finding.summary.startswith("setup.py:1: NumPy has no numpy.distutils")
