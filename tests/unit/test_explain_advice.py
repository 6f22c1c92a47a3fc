"""That a fix fits the situation in the log."""

import re
import shlex

import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st

from provisioner.cli.app import COMMANDS, make_app
from provisioner.explain.causes import examine, explain
from tests.support.logs import CAPTURED, LOGS, MANGLINGS, WRITTEN

NO_TOOLKIT = "OSError: CUDA_HOME environment variable is not set. Please set it to your CUDA install root.\n"
TORCH = '  File "/home/dev/venv/lib/python3.12/site-packages/torch/utils/cpp_extension.py", line 9, in _join\n'
BUILD = "provision build --python /home/dev/venv/bin/python"
EMBEDDED = r"E:\App\python_embeded"
TOO_OLD = "nvcc fatal   : Unsupported gpu architecture 'compute_120'\n"


def pip(source, name, error=NO_TOOLKIT):
    return f"{source}\nrunning bdist_wheel\n{TORCH}{error}ERROR: Failed building wheel for {name}\n"


def imported(module, error):
    return f'Traceback (most recent call last):\n  File "{module}", line 4\nImportError: {error}\n'


FIRST_COMMANDS = [
    (pip("Collecting numpy\nCollecting fast-ops==1.2\nCollecting tqdm", "fast_ops"), f"{BUILD} fast-ops==1.2"),
    (pip("Processing ./ext/fast-ops\nProcessing ./ext/knn", "fast_ops"), f"{BUILD} ./ext/fast-ops"),
    (pip("Obtaining file:///home/dev/my%20ops", "ops") + "Building editable", f"{BUILD} ."),
    (pip("Collecting git+https://example.com/a/ops.git@v2", "ops"), f"{BUILD} git+https://example.com/a/ops.git@v2"),
    (pip("Processing /w/ops", "ops", 'k.cu(3): error: identifier "FLT_MAX" is undefined\n'), f"{BUILD} --port /w/ops"),
    (
        imported("/home/dev/venv/lib/python3.12/site-packages/flash_attn/ops.py", "undefined symbol: _ZN3c104warnEv"),
        f"{BUILD} flash-attn",
    ),
    (
        imported(rf"{EMBEDDED}\Lib\site-packages\gsplat\core.py", "DLL load failed while importing _fused: x"),
        rf"provision build --python {EMBEDDED}\python.exe gsplat",
    ),
    (
        imported(r"C:\my apps\.venv\Lib\site-packages\gsplat\core.py", "DLL load failed while importing _fused: x"),
        r'provision build --python "C:\my apps\.venv\Scripts\python.exe" gsplat',
    ),
    (
        CAPTURED["ninja-missing.jit"],
        "provision run --python /opt/conda/envs/ml/bin/python python /home/dev/ops/train.py",
    ),
    (f"Failed to build `ops==1.2`\n{TORCH}{NO_TOOLKIT}", f"{BUILD} ops==1.2"),
    (f"Failed to build `ops @ file:///w/ext/ops`\n{TORCH}{NO_TOOLKIT}", f"{BUILD} /w/ext/ops"),
    (
        f"Failed to build `ops @ git+https://example.com/ops`\n{TORCH}{NO_TOOLKIT}",
        f"{BUILD} git+https://example.com/ops",
    ),
    (
        imported("/w/detectron2/a.py", "/w/detectron2/_C.so: undefined symbol: _ZN3c104warnEv"),
        "provision build --python python .",
    ),
    (CAPTURED["torch-api-removed.dispatch"], "provision port --write"),
    # No toolchain lets a torch for CUDA 11.8 serve this GPU.
    (pip("Processing /w/ops\ntorch.__version__ = 2.1.2+cu118", "ops", TOO_OLD), "provision create --build --gpu 12.0"),
    (CAPTURED["cuda13-template-linkage.nvcc"], "provision create --build --cuda 12"),
]


@pytest.mark.parametrize(("log", "command"), FIRST_COMMANDS, ids=range(len(FIRST_COMMANDS)))
def test_the_fix_leads_with_the_command_for_the_logs_own_python_and_package(log, command):
    lines = explain(log)[0].fix.splitlines()
    assert lines[0] == command
    assert any(line.startswith("or by hand: ") for line in lines)


@pytest.mark.parametrize(
    "form", ["notebook", "docker's json", "bytes literal", "html", "gh run view", "compose", "utf-16"]
)
def test_a_saved_log_gets_the_same_fix(form):
    for log, _ in FIRST_COMMANDS[::3]:
        assert explain(MANGLINGS[form](log))[0].fix == explain(log)[0].fix


@pytest.mark.parametrize(
    ("log", "by_hand"),
    [
        (CAPTURED["cuda-torch-version-mismatch.setup"], "a CUDA 12.9 toolkit"),
        (CAPTURED["gcc-too-new.jit"], "CC=gcc-11 CXX=g++-11"),
        (WRITTEN["msvc-too-new.0"], "-vcvars_ver=14.39"),
        (CAPTURED["nvcc-too-old-for-gpu.jit"], "CUDA 12.8 or newer"),
        (CAPTURED["nvcc-dropped-arch.cuda13"], "CUDA 12.9 or older"),
        (CAPTURED["torch-api-removed.dispatch"], ".scalar_type()"),
        (CAPTURED["third-party-headers-missing.jit"], "libegl1-mesa-dev"),
        # nvcc 11.5 accepts gcc 11, and then fails on its library.
        ("/opt/cuda-11.5/bin/nvcc\nunsupported GNU version! gcc versions later than 11", "gcc-10"),
        (
            r"C:\w\a.cpp(7): error C2664: 'f(c10::ArrayRef<int64_t>)': cannot convert from 'std::vector<long>'",
            "int64_t for long",
        ),
        (r"C:\w\a.cu(7): error C2975: 'N': invalid template argument", "static constexpr"),
    ],
    ids=range(10),
)
def test_the_fix_by_hand_names_what_to_use(log, by_hand):
    assert by_hand in explain(log)[0].fix


ORPHAN = imported("/v/lib/python3.12/site-packages/acme/ops/a.py", "undefined symbol: _ZN3c104warnEv")


@pytest.mark.parametrize(
    ("log", "cause", "command"),
    [
        (f"  running build_ext\n  {NO_TOOLKIT}  [end of output]", "cuda-toolkit-not-found", "shell --python python"),
        (
            f'> pip install -v "git+https://example.com/ops@v1"\n{NO_TOOLKIT}',
            "cuda-toolkit-not-found",
            "build --python python git+https://example.com/ops@v1",
        ),
        (
            "running install\nrunning build_ext\nerror: [WinError 2] x",
            "cuda-home-wrong",
            "build --python python --port .",
        ),
        (
            ORPHAN.replace("line 4", "line 4, in <module>"),
            "binary-torch-mismatch",
            "fix --python /v/bin/python --entry acme.ops.a",
        ),
        ("RuntimeError: the kernels could not be loaded", "inconclusive", "fix --python python"),
        (
            pip("Processing /w/ops", "ops", "/usr/include/odd.h:3:1: error: something new\n"),
            "inconclusive",
            "build --python /home/dev/venv/bin/python --port /w/ops",
        ),
        (
            r"error: command 'C:\\VC\\bin\\HostX86\\x86\\link.exe' failed with exit code 1181\n[end of output]",
            "msvc-x86-shell",
            "shell --python python",
        ),
        (
            "/v/lib/python3.12/site-packages/acme/a.h:4:8: error: #error CUDA compiler and CUDA toolkit headers are "
            "incompatible, please check your include paths",
            "toolkit-parts-mixed",
            "shell --python /v/bin/python",
        ),
    ],
    ids=range(8),
)
def test_the_first_command_names_only_what_the_log_shows_to_exist(log, cause, command):
    finding = explain(log)[0]
    assert (finding.cause, finding.fix.splitlines()[0]) == (cause, f"provision {command}")


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("'CPUGenerator' is not a member of 'at'", "torch-api-removed"),
        ('identifier "CUB_ALIGN" is undefined', "cuda-api-removed"),
        ("'DispatchTable' was not declared in this scope", "source-error"),
        ("no match for 'operator+' (operand types are 'at::Tensor' and 'at::Tensor')", "torch-too-old-for-code"),
    ],
)
def test_a_name_that_a_release_lacks_is_not_blamed_on_the_source(error, cause):
    assert explain(f"/w/a.cpp:3:1: error: {error}")[0].cause == cause


def test_a_wheels_user_is_not_sent_to_a_source_folder():
    fix = explain(FIRST_COMMANDS[6][0])[0].fix
    assert rf"{EMBEDDED}\python.exe -m pip install" in fix
    assert "build/" not in fix
    assert "provision create" not in fix


def test_an_applications_python_is_not_offered_system_packages_or_a_new_environment():
    log = (
        rf"cl -I{EMBEDDED}\Include a.c"
        + "\na.c(1): fatal error C1083: Cannot open include file: 'Python.h': No such file"
    )
    fix = explain(log)[0].fix
    assert "include and libs" in fix
    assert "python3-dev" not in fix
    assert "provision create" not in fix


def test_a_throw_away_torch_does_not_shape_the_advice():
    frame = 'File "/tmp/pip-build-env-ab12/overlay/lib/python3.12/site-packages/torch/utils/cpp_extension.py"'
    [finding] = explain(f"Collecting ops\ntorch.__version__ = 2.7.0+cu126\nsetup.py\n{frame}\n{NO_TOOLKIT}")
    assert finding.fix.startswith("provision build --python python ops\n")
    assert "--no-build-isolation" in finding.fix
    assert "read from the log" not in finding.evidence


@pytest.mark.parametrize("name", ["submodule-missing.jit", "source-error.link", "ninja-version-edit.setup"])
def test_no_command_is_offered_where_none_helps(name):
    assert "provision" not in explain(CAPTURED[name])[0].fix


@pytest.mark.parametrize(
    "log",
    [
        "ModuleNotFoundError: No module named 'distutils'",
        "ModuleNotFoundError: No module named 'widgets'",
        imported("/v/lib/python3.12/site-packages/scipy/a.py", "version `GLIBCXX_3.4.29' not found"),
    ],
    ids=range(3),
)
def test_no_build_is_offered_for_what_is_no_extension(log):
    assert "provision build" not in explain(log)[0].fix


def test_a_package_is_not_taken_for_one_of_a_similar_name():
    assert "--python python torch-sparse\n" in explain("ModuleNotFoundError: No module named 'torch_sparse'")[0].fix


@pytest.mark.parametrize(
    "log",
    [
        "ModuleNotFoundError: No module named 'acme_ops'",
        "ModuleNotFoundError: No module named 'acme_cuda'",
        imported("/v/lib/python3.12/site-packages/acme/a.py", "undefined symbol: _ZN3c104warnEv"),
        "ERROR: acme-1.0-cp38-cp38-linux_x86_64.whl is not a supported wheel on this platform.",
        pip("", "acme"),
        pip("", "acme", "error: subprocess-exited-with-error\n"),
    ],
    ids=range(6),
)
def test_no_command_installs_a_name_that_is_only_a_guess(log):
    [fix] = [finding.fix for finding in explain(log)]
    assert not re.search(r"(?:provision build|pip install) [^;,\n]*acme|install acme", fix)


def test_provisions_own_build_gets_only_the_fix_by_hand():
    assert "provision" not in examine(FIRST_COMMANDS[0][0], commands=False).findings[0].fix


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.text(alphabet="ab/ -$`;&|'\"%!<>*()\\", min_size=1, max_size=12))
def test_a_logs_text_cannot_add_to_a_command(text):
    log = pip(f"Processing /w/{text}", "ops").replace("/home/dev", f"/home/{text}")
    assert not set(explain(log)[0].fix.splitlines()[0]) & set("$`;&|'%!<>*")


def test_a_password_in_a_url_stays_out_of_the_command():
    assert "hunter2" not in explain(pip("Collecting git+https://me:hunter2@example.com/a/ops", "ops"))[0].fix


def test_every_suggested_command_parses():
    fixes = [finding.fix for log in [*LOGS.values(), *dict(FIRST_COMMANDS)] for finding in explain(log)]
    lines = {found for fix in fixes for found in re.findall(r"(?m)(?:^|: |`)provision ([^`\n]+)", fix)}
    assert {line.split()[0] for line in lines} == {"build", "run", "shell", "port", "create", "doctor", "fix"}
    for line in lines:
        name, *arguments = shlex.split(line)
        assert name in COMMANDS
        parsed = typer.main.get_command(make_app([name])).commands[name].make_context(name, list(arguments))
        if "--python" in arguments:
            assert str(parsed.params["python"]) == arguments[1], line
