"""A Hugging Face hub on loopback, with one repository. It records what it is asked for."""

import hashlib
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FIRST, SECOND = "a" * 40, "b" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        with suppress(ConnectionError):  # a client that wants only the header hangs up
            self.wfile.write(self._answer())

    def _answer(self):
        hub = self.server
        revision, _, file = self.path.partition("/resolve/")[2].partition("/")
        kind = "head" if self.command == "HEAD" else "header" if "Range" in self.headers else "download"
        commit = revision if revision in hub.commits else hub.main
        hub.requests.append((kind, revision, file))
        refusal = hub.refuse(kind, file)
        path = hub.commits[commit] / file
        status, code = refusal or ((200, "") if path.is_file() else (404, "EntryNotFound"))
        body = path.read_bytes() if status == 200 else b""  # as some mirrors do, it ignores ranges
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main, self.requests = {FIRST: folder}, FIRST, []
        self.refuse = lambda kind, file: None  # or a status and an error code

    def weights(self, kind):
        """The safetensors files that got this kind of request, once for each."""
        return sorted(file for own, _, file in self.requests if own == kind and file.endswith(".safetensors"))


@contextmanager
def serve_hub(folder):
    with Hub(folder) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
