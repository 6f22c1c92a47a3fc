import compileall
import os
import re
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_configure(config):
    # The machine's own indexes stay out of the tests, but for the slow ones, which fetch real packages.
    if "not slow" in config.option.markexpr:
        for name in [name for name in os.environ if re.match(r"(PIP|UV)_.*(INDEX|LINKS)|VIRTUAL_ENV$", name)]:
            del os.environ[name]
        os.environ.update(PIP_CONFIG_FILE=os.devnull, UV_CONFIG_FILE=os.devnull)
    # Hundreds of tests start provision, and under PYTHONDONTWRITEBYTECODE each would compile it again.
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(Path(__file__).parents[1] / "provisioner", quiet=2)


def pytest_addoption(parser):
    parser.addoption("--only-skip", metavar="REGEX", help="fail a test that is skipped for any other reason")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    expected = item.config.getoption("only_skip")
    if report.skipped and expected is not None and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not re.fullmatch(expected, reason):
            report.outcome, report.longrepr = "failed", f"skipped unexpectedly: {reason}"
    return report
