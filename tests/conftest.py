import compileall
import os
import re
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

_OF_INDEXES = re.compile(r"(PIP|UV)_.*(INDEX|LINKS|CONFIG_FILE)|VIRTUAL_ENV$")
_INDEX_SETTINGS = pytest.StashKey[dict]()


def pytest_configure(config):
    # The machine's own indexes stay out of the tests. Those that fetch real packages ask for `own_indexes`.
    config.stash[_INDEX_SETTINGS] = {name: os.environ.pop(name) for name in filter(_OF_INDEXES.match, list(os.environ))}
    os.environ.update(PIP_CONFIG_FILE=os.devnull, UV_CONFIG_FILE=os.devnull)
    # Hundreds of tests start provision, and under PYTHONDONTWRITEBYTECODE each would compile it again.
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(Path(__file__).parents[1] / "provisioner", quiet=2)


@pytest.fixture(scope="session")
def own_indexes(pytestconfig):
    """The variables that give the machine's own index settings back. None removes one."""
    return {"PIP_CONFIG_FILE": None, "UV_CONFIG_FILE": None} | pytestconfig.stash[_INDEX_SETTINGS]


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
