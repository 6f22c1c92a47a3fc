import random
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from provisioner.errors import BadInput
from provisioner.explain.causes import examine, explain, import_failure
from provisioner.explain.log import MAX_BYTES
from provisioner.findings import errors
from tests.support.cli import SHARED, needs_shared
from tests.support.logs import CAPTURED, LOGS, MANGLINGS, WORDINGS, WRITTEN, cause_of, wrapped

STOPPED = "\nninja: build stopped: subcommand failed.\n"
TOO_OLD = "nvcc fatal   : Unsupported gpu architecture 'compute_89'"


def verdict(log):
    found = explain(log)
    return found[0].cause if errors(found) or (found and found[0].cause == "inconclusive") else "success"


def samples():
    rows = [line.split("\t") for line in (SHARED / "logs" / "expected.tsv").read_text("utf-8").splitlines()[1:]]
    return [((SHARED / "logs" / name).read_text("utf-8"), cause, regex) for name, cause, regex in rows]


@pytest.mark.parametrize("name", LOGS)
def test_a_log_gives_its_cause_and_no_other_error(name):
    assert verdict(LOGS[name]) == cause_of(name)
    assert len(errors(explain(LOGS[name]))) <= 1


def test_other_wordings_give_their_cause():
    found = {name: verdict(log) for name, log in WORDINGS.items()}
    assert {name: cause for name, cause in found.items() if cause != cause_of(name)} == {}


def test_a_wrapped_path_of_msvcs_is_not_the_projects():
    assert verdict(MANGLINGS["all at once"](WORDINGS["msvc-too-new.w1"])) == "msvc-too-new"


def test_no_gpu_after_a_successful_build_is_not_a_fault_of_the_build():
    assert (
        verdict(CAPTURED["success.setup"] + "RuntimeError: Found no NVIDIA driver on your system.") == "driver-missing"
    )


def test_a_general_signature_does_not_answer_for_another_error():
    retried = "fatal: unable to access 'https://example.com/a.git/'\n" + "compiling one more file\n" * 40
    assert verdict(retried) == "download-failed"
    assert verdict(retried + "ValueError: the widget broke\n") == "inconclusive"


def test_a_template_error_in_the_standard_library_is_not_blamed_on_the_compiler():
    assert verdict('/usr/include/c++/13/bits/stl_algo.h(88): error: no operator "<" matches') == "inconclusive"


@pytest.mark.parametrize("mangling", MANGLINGS)
def test_the_cause_survives(mangling):
    # Each mangling takes another twelfth of the logs, to keep the suite quick.
    names = list(LOGS)[list(MANGLINGS).index(mangling) % 12 :: 12]
    found = {name: verdict(MANGLINGS[mangling](LOGS[name])) for name in names}
    assert {name: cause for name, cause in found.items() if cause != cause_of(name)} == {}


@needs_shared
@pytest.mark.parametrize("mangling", [None, "all at once", "line breaks deleted", "notebook"])
def test_the_samples(mangling):
    for log, cause, regex in samples():
        first = explain(MANGLINGS.get(mangling, str)(log))[0]
        assert first.cause == cause
        assert re.search(regex, f"{first.summary}\n{first.evidence}\n{first.fix}", re.IGNORECASE), cause


@needs_shared
def test_the_samples_that_an_earlier_release_missed():
    found = {path.stem: explain(path.read_bytes())[0].cause for path in (SHARED / "logs" / "missed").glob("*.log")}
    # That log shows no conda path, so its fix covers both causes.
    assert {name: cause for name, cause in found.items() if name[3:] != cause} == {
        "58-conda-cuda-targets-layout": "cuda-dev-headers-missing"
    }


@needs_shared
def test_two_logs_in_one_give_both_causes():
    faults = [(log, cause) for log, cause, _ in samples() if cause != "inconclusive"]
    chance = random.Random(0)
    for (one, first), (other, second) in (chance.sample(faults, 2) for _ in range(30)):
        # A malformed CUDA_HOME is a better reason for a missing header than the one that the other log was given.
        if "cuda-home-malformed" not in (first, second):
            assert {first, second} <= {finding.cause for finding in explain(one + other)}


@needs_shared
def test_red_herrings_before_or_a_success_after_do_not_hide_a_cause():
    noise = WRITTEN["success.1"] + WRITTEN["success.2"]
    for log, cause, _ in samples():
        assert verdict(noise + log) == cause
        assert verdict(log + "Successfully installed ninja-1.11.1\n") == cause


def test_red_herrings_in_a_successful_build_give_nothing():
    assert explain(WRITTEN["success.1"] + WRITTEN["success.2"]) == []


def test_a_fault_that_the_build_got_past_is_a_warning():
    [finding] = explain("/bin/sh: 1: nvcc: not found\nbuilding for the CPU\nSuccessfully installed ops-1.0\n")
    assert (finding.cause, finding.severity) == ("cuda-toolkit-not-found", "warning")


def test_a_fault_after_the_last_success_is_an_error():
    assert verdict(CAPTURED["success.jit"] + "/usr/bin/ld: cannot find -lcudart\n") == "cudart-not-linkable"


def test_a_log_cut_off_before_its_cause_is_inconclusive():
    log = CAPTURED["gcc-too-new.jit"]
    for part in (log[: log.index("In file included")], log[log.index("ninja: build stopped") :]):
        [finding] = explain(part)
        assert finding.cause == "inconclusive"
        assert "2>&1" in finding.fix


def test_an_effect_comes_after_its_cause():
    log = f"ops.cpp:1:10: fatal error: cusparse.h: No such file or directory{STOPPED}{WRITTEN['cuda-home-wrong.2']}"
    assert [(finding.cause, finding.severity) for finding in explain(log)] == [
        ("cuda-home-wrong", "error"),
        ("cuda-dev-headers-missing", "warning"),
    ]


def test_a_terminals_html_is_read():
    [finding] = explain('<b>/w/k.cu:4:1:</b> <font color="#EF2929"><b>error: </b></font>expected a declaration')
    assert finding.summary.endswith(": /w/k.cu:4")


def test_an_empty_log_is_said_to_be():
    assert explain(b" \r\n")[0].summary == "the log is empty"


def test_indirect_evidence_is_said_to_be():
    assert explain(CAPTURED["source-error.link"])[0].summary.startswith("most likely")


@pytest.mark.parametrize("before", [0, 1, 409, 410, 6553, 40_000])
def test_the_line_and_its_number_are_quoted(before):
    log = "compiling one more file\r\n" * before + f"  \x1b[31m{TOO_OLD}\x1b[0m{STOPPED}"
    assert explain(log.encode("utf-16"))[0].evidence.splitlines()[0] == f"line {before + 1}: {TOO_OLD}"


def test_a_message_is_found_wherever_it_falls_in_a_long_line():
    for length in range(2**17 - 60, 2**17 + 4, 7):
        assert verdict("x" * length + TOO_OLD) == "nvcc-too-old-for-gpu"


def test_a_cause_is_found_after_thousands_of_other_errors():
    probes = "".join(f"probe.c:1:10: fatal error: h{number}.h: No such file or directory\n" for number in range(3000))
    assert "crypt-h-missing" in [finding.cause for finding in explain(probes + WRITTEN["crypt-h-missing.0"])]


@pytest.mark.parametrize("mangling", list(MANGLINGS)[::2])
@pytest.mark.parametrize(
    ("name", "place", "hint"),
    [
        ("source-error.nvcc", "/home/dev/ops/k.cu:1", "<cfloat>"),
        ("source-error.1", r"D:\my code\ops\scan.cu:77", "_USE_MATH_DEFINES"),
    ],
)
def test_a_source_error_has_its_place_and_a_hint(name, place, hint, mangling):
    [finding] = explain(MANGLINGS[mangling](LOGS[name]))
    assert finding.summary.endswith(f": {place}")
    assert hint in finding.fix


def test_terminal_codes_and_credentials_stay_out():
    log = f"\x1b]0;title\x07\x1b[2J\x9b1m\u202e https://me:hunter2@example.com/x {TOO_OLD} \x1bc\x08"
    evidence = explain(log)[0].evidence
    assert "hunter2" not in evidence
    assert evidence.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "data", [random.Random(0).randbytes(5000), b"\x7fELF\x02\x01\x01" + bytes(500), bytes(99)], ids=range(3)
)
def test_a_binary_file_is_refused(data):
    with pytest.raises(BadInput, match="binary"):
        explain(data)


def test_a_log_over_the_limit_is_refused():
    with pytest.raises(BadInput, match="128 MB"):
        explain(bytes(MAX_BYTES + 1))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sampled_from(list(LOGS)), st.integers(0, 5000), st.integers(0, 5000), st.text())
def test_any_damage_gives_printable_findings(name, start, end, junk):
    for finding in explain(LOGS[name][:start] + junk + LOGS[name][end:]):
        assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", finding.summary + finding.evidence + finding.fix)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sampled_from(list(CAPTURED)), st.integers(30, 200))
def test_any_wrap_width_gives_the_same_cause(name, width):
    assert verdict(wrapped(width)(CAPTURED[name])) == cause_of(name)


def test_rattler_is_not_imported():
    code = f"import sys, provisioner.explain.causes as e; e.explain({TOO_OLD!r}); sys.exit('rattler' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_warning_said_a_thousand_times_does_not_hide_the_error_in_the_same_words():
    assert (
        verdict(WRITTEN["success.2"].splitlines(keepends=True)[8] * 1000 + WRITTEN["torch-api-removed.4"])
        == "torch-api-removed"
    )


def test_a_failure_is_found_after_a_successful_build():
    earlier = CAPTURED["success.setup"] + WRITTEN["success.2"]
    names = [name for name in LOGS if not name.startswith("inconclusive")][::3]
    assert [name for name in names if verdict(earlier + LOGS[name]) != cause_of(name)] == []


@pytest.mark.parametrize(
    "line",
    [
        "ERROR: the widget broke",
        "[setup] error: no widget",
        "fatal: widget",
        "WidgetException: broken",
        "Failed to fetch it",
        "bash: widget: command not found",
        "/usr/bin/ld: cannot open widget.map",
        "widgets.core.Broken: Cannot start",
    ],
)
@pytest.mark.parametrize(
    "log", ["{}\n", "Successfully installed ops-1.0\n{}\n", "{}\nSuccessfully installed ops-1.0\n"]
)
def test_an_unknown_error_line_is_never_taken_for_a_success(log, line):
    explanation = examine(log.format(line))
    assert not explanation.clean_success
    assert line in explanation.findings[0].evidence


def test_a_build_with_harmless_error_lines_is_not_called_successful():
    assert not examine(WRITTEN["success.1"]).clean_success
    assert examine(CAPTURED["success.setup"]).clean_success


def test_deepspeeds_probes_alone_are_a_warning():
    [finding] = explain("test.c\nLINK : fatal error LNK1181: cannot open input file 'aio.lib'\nepoch 1\n")
    assert (finding.cause, finding.severity) == ("deepspeed-aio-windows", "warning")


@pytest.mark.parametrize(
    ("text", "page", "cause"),
    [
        ("'cl' 不是内部或外部命令，也不是可运行的程序", "gbk", "cl-not-on-path"),  # noqa: RUF001
        ('"nvcc" не является внутренней или внешней командой', "cp866", "cuda-toolkit-not-found"),
        ("'cl' は、内部コマンドまたは外部コマンド、", "cp932", "cl-not-on-path"),
        ("'ninja' n'est pas reconnu en tant que commande interne", "cp850", "ninja-missing"),
        ("/usr/bin/ld : ne peut pas trouver -lcudart : Aucun fichier", "cp1252", "cudart-not-linkable"),
    ],
    ids=range(5),
)
def test_a_translated_message_is_read_in_its_code_page_too(text, page, cause):
    assert verdict(text.encode(page)) == verdict(text) == cause


@pytest.mark.parametrize(
    "folder", [r"C:\py\Lib\site-packages\torch\include", r"D:\AI - new\v2.1 beta\torch\include", "include"]
)
def test_an_error_in_torchs_header_is_not_the_projects(folder):
    [finding] = explain(rf"{folder}\ATen/core/ivalue_inl.h(412): error C2059: syntax error: 'template'")
    assert finding.cause == "inconclusive"
    assert "torch's own headers" in finding.summary


def test_a_windows_path_is_not_taken_for_an_escaped_line_break():
    log = r"""'C:/cuda/bin\nvcc' and "C:/cuda/bin\nvcc": """ + TOO_OLD
    assert log in explain(log)[0].evidence


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("ImportError: libtorch_cuda.so: undefined symbol: ncclCommRegister", "binary-cuda-runtime-mismatch"),
        ("OSError: libcudnn.so.9: cannot open shared object file: No such file", "binary-cuda-runtime-mismatch"),
        ("ImportError: libcusparse.so.12: undefined symbol: __nvJitLinkAddData_12_1", "nvjitlink-shadowed"),
        ("ModuleNotFoundError: No module named 'distutils'", "setuptools-missing"),
        ("ImportError: DLL load failed while importing _C: not found", "torch-import-failed"),
    ],
)
def test_torchs_own_import_failure_is_named_without_a_command(error, cause):
    finding = import_failure(error)
    assert finding.cause == cause
    assert "provision" not in finding.fix
