"""Run Microsoft's installer, and wait for it."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence

from provisioner import process
from provisioner.machine.programs import locate
from provisioner.portable.visual_studio import installer_folder
from provisioner.rules.msvc import Installation

_WINGET_SAW_IT_FAIL = 0x8A150006
_UNATTENDED = ["--source", "winget", "--accept-source-agreements", "--accept-package-agreements"]


def installer_command(installation: Installation, environ: Mapping[str, str]) -> list[str]:
    """Return the command for an installation, or nothing if this machine has no program that can make it."""
    if installation.verb != "install":
        setup = os.path.join(installer_folder(environ), "setup.exe")
        return [setup, *installation.arguments] if os.path.isfile(setup) else []
    if winget := locate("winget", environ):
        return [winget, *installation.winget_arguments, *_UNATTENDED]
    bootstrapper = locate("vs_buildtools", environ)
    return [bootstrapper, *installation.arguments] if bootstrapper else []


def run_installer(installation: Installation, command: Sequence[str]) -> process.Result:
    # winget and the bootstrapper ask for an administrator's approval themselves, and setup.exe does not.
    if installation.verb != "install":
        return process.Result(code=run_as_administrator(command), output="")
    result = process.run(command)
    # winget has one code for a failure that it does not know, and prints the installer's own.
    printed = re.findall(r": (-?[0-9]{1,10})\s*$", result.output, re.M)
    if result.code % 2**32 == _WINGET_SAW_IT_FAIL and printed:
        return process.Result(code=int(printed[-1]), output=result.output)
    return result


def run_as_administrator(command: Sequence[str]) -> int:
    """Run a program elevated, and return its exit code or Windows' error. Windows may ask the user first."""
    if sys.platform != "win32":
        raise NotImplementedError
    import _winapi
    import ctypes
    from ctypes import wintypes

    class ShellExecuteInfo(ctypes.Structure):
        _fields_ = (
            *((name, wintypes.DWORD) for name in ("size", "mask")),
            ("window", wintypes.HWND),
            *((name, wintypes.LPCWSTR) for name in ("verb", "file", "parameters", "directory")),
            ("show", ctypes.c_int),
            *((name, wintypes.LPVOID) for name in ("instance", "id_list", "file_class", "class_key")),
            ("hot_key", wintypes.DWORD),
            *((name, wintypes.HANDLE) for name in ("icon", "process")),
        )

    keep_process, wait_for_start, no_error_box, show_normally = 0x40, 0x100, 0x400, 1
    info = ShellExecuteInfo(
        size=ctypes.sizeof(ShellExecuteInfo),
        mask=keep_process | wait_for_start | no_error_box,
        verb="runas",
        file=command[0],
        parameters=subprocess.list2cmdline(command[1:]),
        # The installer refuses to start from its own folder.
        directory=os.environ["SYSTEMROOT"],
        show=show_normally,
    )
    if not ctypes.WinDLL("shell32", use_last_error=True).ShellExecuteExW(ctypes.byref(info)):
        return ctypes.get_last_error()
    try:
        # Ctrl-C does not interrupt a wait that has no timeout.
        while _winapi.WaitForSingleObject(info.process, 200) == _winapi.WAIT_TIMEOUT:
            pass
        return _winapi.GetExitCodeProcess(info.process)
    finally:
        _winapi.CloseHandle(info.process)
