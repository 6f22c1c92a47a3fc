import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from provisioner import process
from tests.support.cli import linux_only

# As ninja does, each job's shell puts its compiler in a process group of its own. A third job waits for a thread.
BUILDING = """
import os, signal
from concurrent.futures import ThreadPoolExecutor
from provisioner import process
from provisioner.cli import main

def job(_):
    shell = "set -m; trap '' TERM HUP; sleep 600 & echo $!; wait"
    process.run(["bash", "-c", shell], on_line=lambda line: os.write(1, line.encode()))

def build(arguments):
    with ThreadPoolExecutor(2) as pool:
        [future.result() for future in [pool.submit(job, number) for number in range(3)]]

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
main._dispatch = build
main.main()
"""


@linux_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGINT"])
def test_a_signal_ends_what_every_thread_started_and_no_more_is_started(name):
    with subprocess.Popen([sys.executable, "-c", BUILDING], stdout=subprocess.PIPE) as run:
        compilers = [psutil.Process(int(run.stdout.readline())) for _ in range(2)]
        try:
            run.send_signal(signal.Signals[name])
            assert run.wait(60) == 130
            assert run.stdout.read() == b""
            for compiler in compilers:
                with suppress(psutil.NoSuchProcess):
                    assert compiler.status() == psutil.STATUS_ZOMBIE
        finally:
            for left in (run, *compilers):
                with suppress(psutil.NoSuchProcess):
                    left.kill()


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows looks in the current folder")
def test_a_program_in_the_current_folder_is_not_taken_for_one_on_path(tmp_path, monkeypatch):
    shutil.copy(os.environ["COMSPEC"], tmp_path / "planted.exe")
    monkeypatch.chdir(tmp_path)
    assert process.run(["planted", "/c", "exit 3"]).code == process.NOT_STARTED
    assert process.run([tmp_path / "planted.exe", "/c", "exit 3"]).code == 3
