"""A stand-in for the Hugging Face Hub on this machine, which serves one folder as any model."""

import hashlib
import json
import re
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee".ljust(40, "0")
_STATUSES = {"limit": 429, "fail": 503, "expire": 403}


class HubServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.sent: dict[str, int] = {}  # bytes, by file
        self.gate: str | None = None  # the reason for refusing every file
        self.takes_ranges = True
        self.commit, self.revisions_asked = COMMIT, set[str]()
        # Requests for a range take these in turn: "drop", "limit", "fail", "expire", "cut"
        # (a body that ends early) or "short" (a smaller range than was asked for).
        self.faults: Iterator[str] = iter(())
        self.faults_made = Counter[str]()
        self.storage: HubServer | None = None  # that requests for weights are redirected to
        self.resolves: list[tuple[str, str | None]] = []  # each file asked for, and the range
        self.is_down = False
        self.logins: set[str | None] = set()

    def handle_error(self, request: object, client_address: object) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # a client may hang up
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: HubServer

    def log_message(self, *arguments: object) -> None:
        pass

    def do_GET(self) -> None:
        path = unquote(urlsplit(self.path).path)
        if self.server.is_down:
            self._send(503, {})
        elif file := re.fullmatch(r"/[^/]+/[^/]+/resolve/([^/]+)/(.+)", path):
            self.server.resolves.append((file[2], self.headers.get("Range")))
            if self.command == "GET":
                self.server.revisions_asked.add(file[1])
                self.server.logins.add(self.headers.get("Authorization"))
            self._send_file(file[2])
        elif re.fullmatch(r"/api/models/[^/]+/[^/]+/tree/.*", path):
            folder = self.server.folder
            names = [p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()]
            rows = [{"type": "file", "path": name, "size": 0, "oid": ""} for name in names]
            self._send(200, {}, json.dumps(rows).encode())
        elif model := re.fullmatch(r"/api/models/([^/]+/[^/]+)(/revision/.*)?", path):
            self._send(200, {}, json.dumps({"id": model[1], "sha": self.server.commit}).encode())
        else:
            self._send(404, {})

    do_HEAD = do_GET

    def _send_file(self, name: str) -> None:
        path, headers = self.server.folder / name, {"X-Repo-Commit": self.server.commit}
        if self.server.gate:
            self._send(401, {"X-Error-Code": "GatedRepo", "X-Error-Message": self.server.gate})
            return
        if not path.is_file():
            self._send(404, headers | {"X-Error-Code": "EntryNotFound"})
            return
        data, status = path.read_bytes(), 200
        headers["ETag"] = f'"{hashlib.sha256(data).hexdigest()}"'
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if name.endswith(".safetensors") and self.server.storage:
            headers |= {"X-Linked-Etag": headers["ETag"], "X-Linked-Size": str(len(data))}
            self._send(302, headers | {"Location": self.server.storage.url + self.path})
            return
        fault = next(self.server.faults, "") if span else ""
        self.server.faults_made[fault] += 1
        if fault in _STATUSES:
            self._send(_STATUSES[fault], {"Retry-After": "0"})
        if fault in ("drop", *_STATUSES):
            return
        if span and self.server.takes_ranges:
            first, last = int(span[1]), min(int(span[2]), len(data) - 1)
            if fault == "short":
                last = (first + last) // 2
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            data, status = data[first : last + 1], 206
        if self.command == "GET":
            self.server.sent[name] = self.server.sent.get(name, 0) + len(data)
        if fault == "cut":
            headers["Content-Length"] = str(len(data))
            data = data[: len(data) // 2]
        self._send(status, headers, data)

    def _send(self, status: int, headers: dict[str, str], body: bytes = b"") -> None:
        self.send_response(status)
        for key, value in ({"Content-Length": str(len(body))} | headers).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


@contextmanager
def serving(folder: Path) -> Iterator[HubServer]:
    with HubServer(folder) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
