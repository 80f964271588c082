"""A server on 127.0.0.1 for a folder's files and for a STAC API. It counts, fails and stalls on demand."""

import json
import re
import threading
import zlib
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

CONFORMANCE = [f"https://api.stacspec.org/v1.0.0/{part}" for part in ("core", "item-search")]


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.sent = [], Counter()  # paths in order; bytes by path
        # By path, what the next requests get: a status, "stall", "cut" (half a body) or None (the file).
        self.faults = defaultdict(list)
        self.stalled, self.released = threading.Event(), threading.Event()
        self.etags, self.token = True, None  # with a token, rasters need it as their query
        self.items, self.page, self.searches, self.methods = [], 2, [], ("GET", "POST")

    def handle_error(self, request, address):
        """A client that hangs up is no news."""


@contextmanager
def serving(folder):
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.released.set()
            server.shutdown()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, address = self.server, urlsplit(self.path)
        path = unquote(address.path).strip("/")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests.append(path)
        self.fault = server.faults[path].pop(0) if server.faults[path] else None
        if self.fault == "stall":
            server.stalled.set()
            server.released.wait()
        if isinstance(self.fault, int):
            self.answer(self.fault, b"")
        elif path == "api":
            links = [{"rel": "search", "href": f"{server.url}/api/search", "type": "application/geo+json"}]
            root = {"type": "Catalog", "id": "api", "stac_version": "1.0.0", "description": "An API"}
            self.json(root | {"conformsTo": CONFORMANCE, "links": links})
        elif path == "api/search" and self.command not in server.methods:
            self.answer(405, b"")
        elif path == "api/search":
            self.search(json.loads(body) if body else dict(parse_qsl(address.query)))
        elif path.startswith("token/"):
            self.json({"token": server.token, "msft:expiry": "2999-01-01T00:00:00Z"})
        elif not (server.folder / path).is_file():
            self.answer(404, b"")
        elif server.token and path.endswith(".tif") and address.query != server.token:
            self.answer(403, b"")
        else:
            self.file(path)

    do_HEAD = do_POST = do_GET

    def file(self, path):
        file = self.server.folder / path
        status = file.stat()
        first, last = self.headers.get("Range", "=0-").partition("=")[2].split("-")
        with file.open("rb") as stream:
            stream.seek(int(first))
            part = stream.read(int(last or status.st_size) + 1 - int(first))
        headers = {"ETag": f'"{zlib.crc32(b"%d" % status.st_mtime_ns)}"'} if self.server.etags else {}
        if "Range" in self.headers:
            headers["Content-Range"] = f"bytes {first}-{int(first) + len(part) - 1}/{status.st_size}"
        self.server.sent[path] += len(part) * (self.command != "HEAD")
        self.answer(206 if "Range" in self.headers else 200, part, headers)

    def search(self, query):
        self.server.searches.append(query)
        start, _, end = query.get("datetime", "../..").partition("/")
        west, south, east, north = map(float, re.findall(r"[-\d.e]+", str(query.get("bbox", (-180, -90, 180, 90)))))
        found = [
            item
            for item in self.server.items
            if item.get("collection") in query.get("collections", [item.get("collection")])
            and start.strip(".")[:19] <= item["properties"]["datetime"][:19] <= (end.strip(".") or "9")
            and (box := item["bbox"])
            and (box[0] <= east and box[2] >= west and box[1] <= north and box[3] >= south)
        ]
        first = int(query.get("first", 0))
        stop = first + self.server.page
        url, rest = f"{self.server.url}/api/search", query | {"first": stop}
        link = (
            {"href": url, "method": "POST", "body": rest}
            if self.command == "POST"
            else {"href": f"{url}?{urlencode(rest)}"}
        )
        links = [link | {"rel": "next"}] * (stop < len(found))
        self.json({"type": "FeatureCollection", "features": found[first:stop], "links": links})

    def json(self, document):
        self.answer(200, json.dumps(document).encode(), {"Content-Type": "application/json"})

    def answer(self, status, content, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            with suppress(OSError):
                self.wfile.write(content[: len(content) // 2] if self.fault == "cut" else content)

    def log_message(self, *_):
        pass
