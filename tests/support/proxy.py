"""An HTTP proxy in front of the test's own S3 server, which can delay, refuse, cut and stall requests."""

import contextlib
import http.client
import socket
import ssl
import struct
import subprocess
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    method: str
    path: str  # with its query
    body: bytes
    headers: object

    @property
    def is_part(self):
        return self.method == "PUT" and "partNumber=" in self.path

    @property
    def completes_upload(self):
        return self.method == "POST" and "uploadId=" in self.path

    @property
    def changes(self):
        return self.method not in ("GET", "HEAD")


def self_signed(directory):
    """A server's context for 127.0.0.1, and the certificate file that a client must trust."""
    key, certificate = directory / "key.pem", directory / "certificate.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test -days 1"
    command += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    return context, certificate


class Proxy(ThreadingHTTPServer):
    """`fault(request)` may return an HTTP status, a status with S3's error code, "reset", "stall",
    "lose the reply" or "cut the body". With `tls`, an `SSLContext`, clients reach it by HTTPS.

    `after(request)` runs once the server has answered, and before the client hears of it.
    """

    request_queue_size = 256

    def __init__(self, server, *, delay_s=0.0, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.delay_s = server.removeprefix("http://"), delay_s
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.fault = self.after = lambda request: None
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, length = self.server, int(self.headers.get("Content-Length", 0))
        request = Request(self.command, self.path, self.rfile.read(length), self.headers)
        time.sleep(proxy.delay_s)
        fault = proxy.fault(request) or None
        if isinstance(fault, int | tuple):
            status, code = (fault, "Injected") if isinstance(fault, int) else fault
            return self.answer(status, [], f"<Error><Code>{code}</Code></Error>".encode())
        if fault == "stall":
            proxy.closing.wait()
        if fault in ("reset", "stall"):
            return self.reset()
        # The Host header stays, as the signature covers it.
        with contextlib.closing(http.client.HTTPConnection(proxy.upstream)) as upstream:
            upstream.request(self.command, self.path, request.body, dict(self.headers))
            reply = upstream.getresponse()
            body = reply.read()
        proxy.after(request)
        if fault == "cut the body":
            self.answer(reply.status, reply.getheaders(), body[: len(body) // 2])
        self.reset() if fault else self.answer(reply.status, reply.getheaders(), body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, status, headers, body):
        self.send_response_only(status)
        headers = {name.lower(): value for name, value in headers}
        for name in ("transfer-encoding", "connection"):
            headers.pop(name, None)
        for name, value in ({"content-length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

    def log_message(self, *_):
        pass
