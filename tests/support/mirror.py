"""A mirror of every channel on loopback, which can be told to fail, and a user whose pixi is pointed at it."""

import os
import re
import subprocess
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

from provisioner.resolve.catalog import channel_url
from provisioner.sources.index import default_index
from tests.support import cli


class Faults(dict):
    """By a part of the path: a status code, "truncate", "corrupt", or a function that returns one or None."""

    def __init__(self):
        self.unused = set()

    def __setitem__(self, part, fault):
        self.unused.add(part)
        super().__setitem__(part, fault)

    def fire(self, path):
        part = next((part for part in list(self) if part in path), None)
        self.unused.discard(part)
        fault = self.get(part)
        return fault() if callable(fault) else fault


class Mirror:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.requests = []
        self.headers = {}
        self.login = ""
        """USER:PASSWORD, without which every request is refused."""
        self.sizes = {}
        """By the start of a path, the size that a HEAD request is told."""
        self._faults = Faults()
        mirror = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                mirror._answer(self)

            do_HEAD = do_GET

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *arguments: None
        self.url = f"http://127.0.0.1:{self._server.server_port}/"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def faults(self):
        return self._faults

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
        assert not self.faults.unused, f"no request met the faults set for {sorted(self.faults.unused)}"

    def contacted(self, channel):
        return any(path.startswith(f"/{channel}/") for path in self.requests)

    def _answer(self, handler):
        path = unquote(handler.path)
        self.requests.append(path)
        fault = self.faults.fire(path)
        if self.login and handler.headers.get("Authorization") != f"Basic {b64encode(self.login.encode()).decode()}":
            fault = 401
        file = self.folder / path.lstrip("/")
        file = file / "index.html" if file.is_dir() else file
        if isinstance(fault, int) or not file.is_file():
            handler.send_error(fault if isinstance(fault, int) else 404)
            return
        body = file.read_bytes()
        if asked := re.fullmatch(r"bytes=(\d*)-(\d*)", handler.headers.get("Range", "")):
            whole = len(body)
            first = int(asked[1]) if asked[1] else max(0, whole - int(asked[2]))
            body = body[first : int(asked[2]) + 1 if asked[1] and asked[2] else None]
            handler.send_response(206)
            handler.send_header("Content-Range", f"bytes {first}-{first + len(body) - 1}/{whole}")
        else:
            handler.send_response(200)
        kind = "text/html" if file.suffix == ".html" else "application/octet-stream"
        for name, value in ({"Content-Type": kind, "Accept-Ranges": "bytes"} | self.headers).items():
            handler.send_header(name, value)
        told = [size for start, size in self.sizes.items() if handler.command == "HEAD" and path.startswith(start)]
        handler.send_header("Content-Length", str(told[0] if told else len(body)))
        handler.end_headers()
        if handler.command == "GET":
            handler.wfile.write({"truncate": body[: len(body) // 2], "corrupt": body[:-1] + b"?"}.get(fault, body))


class User:
    """Someone with their own home and caches, who reaches no channel but through the mirror."""

    def __init__(self, home, mirror, pixi):
        self.home, self.mirror, self.pixi_program = Path(home), mirror, pixi
        # It stands for PyTorch's index, and answers only through the mirror.
        self.torch_index = mirror.url.replace("127.0.0.1", "localhost") + "torch-index"
        self.config = self.home / "pixi-home" / "config.toml"
        self.config.parent.mkdir(parents=True)
        self.config.write_text(
            f'[mirrors]\n"{channel_url("conda-forge").removesuffix("conda-forge")}" = ["{mirror.url}"]\n'
            f'"{default_index()}" = ["{mirror.url}simple"]\n'
            f'"{self.torch_index}" = ["{mirror.url}whl"]\n'
        )
        inherited = [name for name in os.environ if name.startswith(("PIXI_", "CONDA_", "PROVISION_", "_PROVISION_"))]
        self.env = dict.fromkeys([*inherited, "CUDA_HOME", "CUDA_PATH"]) | {
            "PROVISION_TORCH_INDEX": self.torch_index,
            "PIXI_HOME": self.config.parent,
            "PIXI_CACHE_DIR": self.home / "cache",
            "PROVISION_CACHE_DIR": self.home / "provision",
            "PATH": os.pathsep.join([*([str(pixi.parent)] if pixi else []), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent / "no_gpu"), str(cli.REPOSITORY)]),
        }

    def variables(self, **more):
        return {name: str(value) for name, value in (os.environ | self.env | more).items() if value is not None}

    def provision(self, *arguments, cwd, env=None, stdin=b"", expect=None):
        return cli.provision(*arguments, cwd=cwd, env=self.env | (env or {}), stdin=stdin, expect=expect, fork=True)

    def run(self, *command, cwd, check=True, **variables):
        """Any other program, such as git or a shell. Gives its standard output."""
        done = subprocess.run(command, cwd=cwd, env=self.variables(**variables), capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done.stdout

    def pixi(self, *arguments, cwd, **variables):
        return self.run(self.pixi_program, *arguments, cwd=cwd, CONDA_OVERRIDE_CUDA="13", **variables)

    def with_gpu(self, name, capability, driver="580.65", cuda="13.0"):
        """Variables under which a stand-in nvidia-smi reports this GPU."""
        program = self.home / f"gpu-{capability}-{driver}" / "nvidia-smi"
        program.parent.mkdir(exist_ok=True)
        program.write_text(
            f'#!/bin/sh\n[ $# = 0 ] && echo "CUDA Version: {cuda}" || echo "{name}, {driver}, {capability}"\n'
        )
        program.chmod(0o755)
        return {"PATH": f"{program.parent}{os.pathsep}{self.env['PATH']}", "PROVISION_TEST_GPU": "1"}


def committed_files(root):
    """Everything in a project that git would see."""
    paths = (path.relative_to(root) for path in Path(root).rglob("*") if path.is_file())
    return {path.as_posix(): Path(root, path).read_bytes() for path in paths if path.parts[0] not in (".pixi", ".git")}


def snapshot(folder):
    """Everything under a folder, such that any write shows."""
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}
