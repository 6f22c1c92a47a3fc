"""The causes, their signatures and their page in the docs. Run as a module, this file writes that page."""

import re

from provisioner.explain.signatures import pattern, reading_rules, signatures
from provisioner.rules.tables import causes
from tests.support.cli import REPOSITORY, SHARED, needs_shared
from tests.support.logs import LOGS, WORDINGS, cause_of

PAGE = REPOSITORY / "docs/reference/causes.md"
CASES = [case for signature in signatures() for case in signature.cases]
INTRODUCTION = """\
<!-- Generated from provisioner/rules/data/causes.toml by: python -m tests.unit.test_causes -->

# Causes of failed builds

`provision explain` and `provision doctor` name these by id, and print the fix.
"""
GROUPS = {
    "toolchain": "Mended by `build --python` or `run --python`",
    "port": "Mended by `build --port`",
    "stack": "Needs another torch or CUDA",
    "": "Mended by hand",
}


def page():
    def row(cause):
        sign = re.sub(r"[\\<>*$_]", r"\\\g<0>", cause.sign)
        return f"|`{cause.id}`|{'' if cause.platform == 'both' else cause.platform.capitalize()}|{sign}|\n"

    return INTRODUCTION + "".join(
        f"\n## {title}\n\n|Id|Only on|What you see|\n|-|-|-|\n"
        + "".join(row(cause) for cause in causes().values() if cause.mended_by == mended_by)
        for mended_by, title in GROUPS.items()
    )


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "regenerate it: python -m tests.unit.test_causes"


@needs_shared
def test_the_surveys_ids_are_kept():
    assert list(causes())[:62] == re.findall(r"(?m)^\| `([\w-]+)`", (SHARED / "facts" / "causes.md").read_text("utf-8"))


def test_every_cause_has_a_signature_and_a_log():
    hinted = {hint.get("cause", "") for hint in reading_rules()["hint"]}
    assert {*hinted, *(case.cause for case in CASES)} - {""} == set(causes())
    assert set(map(cause_of, LOGS | WORDINGS)) - {"success"} == set(causes())


def test_effects_name_known_causes():
    for cause, effects in reading_rules()["explains"].items():
        assert {cause, *effects} <= set(causes())


def test_every_condition_compiles_and_can_match_dense_text():
    for case in CASES:
        for text in (case.before, case.after, case.near, case.not_near, case.command, *case.values.values()):
            assert not re.search(rb"[A-Z'\"]", pattern(text).pattern), text


def test_every_wording_is_for_a_known_situation():
    situations = {*reading_rules()["traits"], *reading_rules()["steps"], "linux", "embedded", "folder"}
    for advice in (*CASES, *causes().values()):
        assert set(advice.when) <= situations
        assert advice.mended_by in (None, *GROUPS)


def test_every_phrase_has_words_to_filter_on():
    for signature in signatures():
        for phrase in signature.phrases:
            assert max(map(len, phrase.literals)) >= 5, phrase.regex.pattern


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
