import pytest
from hypothesis import given
from hypothesis import strategies as st

from provisioner.port.cpp.preprocessor import Branches
from provisioner.port.cpp.tokens import END, Tokens
from provisioner.port.needs import scan
from provisioner.port.table import rules
from provisioner.rules.stack import Stack
from provisioner.rules.tables import causes
from provisioner.scan.source import EVERYWHERE, NOWHERE
from tests.support.scanning import EXTENSION, needs_of
from tests.support.trees import write_tree

THC = "#include <THC/THC.h>\n"
OLD_THC, OLD_DISPATCH, BEFORE_13 = "torch 1.10 or older", "torch 2.5 or older", "cuda 12.9 or older"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (THC, OLD_THC),
        ('  #  include "THC/THCNumerics.cuh"', OLD_THC),
        ("#include <TH/TH.h>", OLD_THC),
        ("THCudaCheck(cudaGetLastError());", OLD_THC),
        ("extern THCState *state;", OLD_THC),
        ('#define CHECK(x) AT_CHECK(x.is_cuda(), "no")', "torch 1.4 or older"),
        ('AT_DISPATCH_FLOATING_TYPES(x.type(), "f", ([&] {}));', OLD_DISPATCH),
        ('AT_DISPATCH_ALL_TYPES(\n  inputs[0].type(), /* why */\n  "f", [&] {});', OLD_DISPATCH),
        ('AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x->type(), "f", [&] {});', OLD_DISPATCH),
        ('#define RUN(x) \\\n AT_DISPATCH_FLOATING_TYPES( \\\n x.type() \\\n , "f", [&] {})', OLD_DISPATCH),
        ("texture<float, 2, cudaReadModeElementType> image;", "cuda 11.8 or older"),
        ("cudaBindTexture(0, image, data, size);", "cuda 11.8 or older"),
        ("#include <nvToolsExt.h>", "cuda 12.8 or older"),
        ("cudaDeviceProp p; int rate = p.clockRate;", BEFORE_13),
        ("auto rate = at::cuda::getCurrentDeviceProperties()->memoryClockRate;", BEFORE_13),
        ("cudaThreadSynchronize();", BEFORE_13),
        ("#include <texture_fetch_functions.h>", BEFORE_13),
        ("auto sum = Reduce(storage).Reduce(x, cub::Sum());", BEFORE_13),
        ("#include <glm/glm.hpp>", "glm"),
        ("#include <EGL/egl.h>", "libegl-devel on linux"),
        ("int big = 1'000'000; char quote = '\"'; cudaThreadSynchronize();", BEFORE_13),
        ('auto url = "a://b/*"; cudaThreadSynchronize(); /* */', BEFORE_13),
    ],
)
def test_code_that_limits_the_stack(tmp_path, code, expected):
    assert needs_of(tmp_path, {"op.cu": code}) == [expected]


@pytest.mark.parametrize(
    "code",
    [
        "#include <THC/THCAtomics.cuh>\n#include <THC/THCDeviceUtils.cuh>",
        "#include <nvtx3/nvToolsExt.h>",
        "#include <MATH/tables.h>",
        "MY_AT_CHECK(x); AT_CHECKED(x); FORMAT_CHECK(x);",
        "bool on_gpu = x.type().is_cuda(); f(x.type(), 1); // AT_DISPATCH_ALL_TYPES",
        'AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "f", [&] { g(y.type(), 1); });',
        "AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), name, [&] g(y.type(), 1));",
        'AT_DISPATCH_FLOATING_TYPES(x.type().scalarType(), "f", [&] {});',
        "struct Audio { int clockRate; }; int rate = audio.clockRate;",
        "cudaDeviceGetAttribute(&rate, cudaDevAttrClockRate, 0); cudaDeviceProp p;",
        "cub::DeviceReduce::Sum(a, b); cub::MaxOf(a);",
        "float v = tex2D<float>(texture, x, y);",
        "// " + THC,
        "/*\n" + THC + "AT_CHECK(x);\n*/",
        "// a comment that goes on \\\nAT_CHECK(x);",
        'puts("AT_CHECK is gone \\" THCudaCheck too");',
        'auto source = R"cu(\n' + THC + ')" AT_CHECK )cu";',
        "/* never closed\n" + THC,
        "#ifndef AT_CHECK\n#define AT_CHECK TORCH_CHECK\n#endif\nAT_CHECK(x);",
        "#ifndef TORCH_CHECK\n#define TORCH_CHECK AT_CHECK\n#endif",
    ],
)
def test_code_that_only_looks_like_it(tmp_path, code):
    assert needs_of(tmp_path, {"op.cu": code}) == []


@pytest.mark.parametrize(
    ("before", "counts"),
    [
        ("#if 0", False),
        ("#if 0\n#else", True),
        ("#if 1\n#else", False),
        ("#if 0\n#if 1\n#endif", False),
        ("#if 0\n#elif 1", True),
        ("#if 1\n#elif 1", False),
        ("#if TORCH_VERSION_MAJOR == 1 && \\\n  TORCH_VERSION_MINOR < 11", False),
        ("#if TORCH_VERSION_MAJOR > 1 || (TORCH_VERSION_MAJOR == 1 && TORCH_VERSION_MINOR >= 11)\n#else", False),
        ("#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 105", True),
        ("#if defined(CUDA_VERSION) && CUDA_VERSION < 13000", False),
        ("#if CUDART_VERSION >= 11000L // always, nowadays", True),
        ("#if __CUDACC_VER_MAJOR__ >= 13\n#else", False),
        ("#ifdef VERSION_GE_1_11\n#else", False),
        ("#ifndef VERSION_GE_1_11", False),
        ("#if MY_VERSION_AT_LEAST(1, 11)\n#else", False),
        ("#if __has_include(<THC/THC.h>)", False),
        ("#if __has_include(<ATen/cuda/Atomic.cuh>)\n#else", False),
        ("#ifndef OP_H\n#define OP_H", True),
        ("#if !defined(OP_H)\n#define OP_H", True),
        ("#ifdef WITH_CUDA", True),
        ("#ifdef __HIP_PLATFORM_AMD__", False),
        ("#ifndef USE_ROCM", True),
        ("#define LEGACY 0\n#if LEGACY", False),
        ("#define LEGACY 1\n#if LEGACY", True),
        ("#if CUDA_VERSION < 11000\n#define LEGACY\n#endif\n#ifdef LEGACY", False),
        ("#ifdef _WIN32\n#define SEP 1\n#endif\n#if 1", True),
    ],
)
def test_guards(tmp_path, before, counts):
    assert needs_of(tmp_path, {"op.h": f"{before}\n{THC}#endif\n"}) == [OLD_THC] * counts


def test_code_after_a_guard_counts_again(tmp_path):
    assert needs_of(tmp_path, {"op.h": f"#if 0\n#endif\n#endif\n{THC}"}) == [OLD_THC]


def test_a_guard_for_one_system(tmp_path):
    code = "#ifdef _WIN32\n#include <GL/glew.h>\n#include <EGL/egl.h>\n#else\n#include <GLFW/glfw3.h>\n#endif"
    assert needs_of(tmp_path, {"op.h": code}) == ["glew on windows", "libgl-devel on linux", "glfw on linux"]


@pytest.mark.parametrize("setting", ['extra_compile_args=["-DWITH_GL"]', 'define_macros=[("WITH_GL", None)]'])
def test_a_macro_from_the_build_script_opens_its_guard(tmp_path, setting):
    files = {"op.h": "#ifdef WITH_GL\n#include <GL/glew.h>\n#endif"}
    assert needs_of(tmp_path, files) == []
    assert needs_of(tmp_path, {"setup.py": f"{EXTENSION}CUDAExtension({setting})"}) == ["libgl-devel on linux", "glew"]


@pytest.mark.parametrize(
    "shim", [{"z/compat.h": "#define AT_CHECK TORCH_CHECK"}, {"setup.py": 'flags = ["-DAT_CHECK=TORCH_CHECK"]'}]
)
def test_a_name_that_the_project_defines_elsewhere(tmp_path, shim):
    assert needs_of(tmp_path, {"op.cu": "AT_CHECK(x);", **shim}) == []


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_the_line_is_that_of_the_use(tmp_path, ending, encoding):
    lines = ["/* café", "*/", 'auto s = R"(', ')";', "AT_DISPATCH_ALL_TYPES(", '  x.type(), "f", [&] {});']
    [need] = scan(write_tree(tmp_path, {"src/op.cu": ending.join(lines).encode(encoding)}))
    assert (need.path, need.line) == ("src/op.cu", 6)
    assert ".scalar_type()" in need.why


def test_every_row_names_its_source_and_an_edit():
    for rule in rules():
        if not rule.package:
            assert rule.source and "; " in rule.why and rule.cause in causes(), rule.id


PIECES = [
    "#if ",
    "#else",
    "#endif",
    "#elif ",
    "#define ",
    "#ifdef ",
    "\n",
    "\\\n",
    "/*",
    "*/",
    "//",
    '"',
    "'",
    'R"(',
    ')"',
]
PIECES += ["(", ")", "0", "1", "!", "&&", "<", "-", "*", "defined", " X ", "CUDA_VERSION", "\0", "²"]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_the_tokens_of_any_text_lie_in_order_where_they_say(text):
    tokens = Tokens(text)
    Branches(tokens, {}, Stack())
    assert tokens.starts == sorted(tokens.starts)
    for word, start in zip(tokens.words, tokens.starts, strict=True):
        assert word in (END, '"') or text.startswith(word, start)


def expressions():
    """The same condition in C and in Python."""
    atoms = st.integers(0, 3).map(lambda number: (str(number), str(number)))
    comparisons = st.tuples(atoms, st.sampled_from(["<", "<=", "==", "!=", ">"]), atoms).map(
        lambda parts: (f"{parts[0][0]} {parts[1]} {parts[2][0]}",) * 2
    )

    def combined(inner):
        negated = inner.map(lambda pair: (f"!({pair[0]})", f"(not ({pair[1]}))"))
        joined = st.tuples(inner, st.sampled_from([("&&", "and"), ("||", "or")]), inner)
        return negated | joined.map(lambda parts: tuple(f"({a} {sign} {b})" for a, sign, b in zip(*parts, strict=True)))

    return st.recursive(atoms | comparisons, combined, max_leaves=6)


@given(expressions())
def test_conditions_agree_with_python(pair):
    tokens = Tokens(f"#if {pair[0]}\nyes\n#else\nno\n#endif")
    branches = Branches(tokens, {}, Stack())
    taken, left = ("yes", "no") if eval(pair[1]) else ("no", "yes")
    assert branches.at(tokens.words.index(taken)).sure == EVERYWHERE
    assert branches.at(tokens.words.index(left)).alive == NOWHERE
