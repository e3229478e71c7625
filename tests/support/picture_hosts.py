"""A web server on loopback that hands out one picture, well and badly."""

import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from support.pictures import noise, saved

PICTURE = noise(60, 40)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route, _, query = unquote(self.path).partition("?")
        with contextlib.suppress(OSError):
            if route in ("/picture", "/my café.png"):
                self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/plain\r\n\r\n" + saved(PICTURE))
            elif route in ("/to", "/loop"):
                self.wfile.write(f"HTTP/1.0 302 Found\r\nLocation: {query or route}\r\n\r\n".encode())
            elif route == "/endless":
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
                for _ in range(64):
                    self.wfile.write(bytes(2**20))
            elif route == "/trickle":
                self.wfile.write(b"HTTP/1.0 200 OK\r\n" + b"\r\n" * (query == "body"))
                for _ in range(6000):
                    self.wfile.write(b"a")
                    time.sleep(0.01)
                self.server.outlasted = True
            elif route == "/held":
                self.server.holding.set()
                self.server.release.wait(60)
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + saved(PICTURE))
            elif route == "/other-protocol":
                self.wfile.write(b"secret greeting\r\n")
            else:
                self.wfile.write(b"HTTP/1.0 404 Not Found\r\n\r\n")


class Host(ThreadingHTTPServer):
    connections = 0
    outlasted = False

    def verify_request(self, request, address):
        self.connections += 1
        return True


@contextlib.contextmanager
def hosting(address, tls=None):
    with Host((address, 0), Handler) as host:
        if tls:
            host.socket = tls.wrap_socket(host.socket, server_side=True)
        host.url = f"http{'s' * bool(tls)}://{address}:{host.server_port}"
        host.holding, host.release = threading.Event(), threading.Event()
        threading.Thread(target=host.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield host
        finally:
            host.shutdown()
