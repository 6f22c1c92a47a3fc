"""Serve pages of links, and files, to a pip or a pixi on this machine."""

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import IO, Any, NamedTuple, cast
from urllib.parse import unquote, urlsplit

HOST = "127.0.0.1"


class Content(NamedTuple):
    size: int
    write: Callable[[IO[bytes]], object]


class _Server(ThreadingHTTPServer):
    request_queue_size = 256  # pixi asks for fifty files at once.


@contextmanager
def serve(answer: Callable[[str], Content | list[str]]) -> Iterator[str]:
    """Yield an address that other users cannot guess. `answer` gives a file or links for the last part of a path."""
    secret = secrets.token_hex(8)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self) -> None:
            asked, *parts = unquote(urlsplit(self.path).path).strip("/").split("/")
            found = answer("".join(parts[-1:])) if asked == secret else []
            self.send_response(200 if found else 404)
            if isinstance(found, Content):
                kind, caching = "application/octet-stream", "max-age=365000000, immutable"
            else:
                kind, caching = "text/html; charset=utf-8", "no-store"
                page = "\n".join(["<!DOCTYPE html>", *found]).encode()
                found = Content(len(page), lambda file: file.write(page))
            for name, value in (("Content-Type", kind), ("Content-Length", found.size), ("Cache-Control", caching)):
                self.send_header(name, str(value))
            self.end_headers()
            with suppress(ConnectionError):
                if self.command == "GET":
                    found.write(cast(IO[bytes], self.wfile))

        do_GET = do_HEAD

        def log_message(self, format: str, *arguments: Any) -> None:
            pass

    with _Server((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://{HOST}:{server.server_port}/{secret}/"
        finally:
            server.shutdown()
