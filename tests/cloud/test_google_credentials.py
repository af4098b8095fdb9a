"""Google's credential files, against a token service and a bucket that both are this test's own server."""

import contextlib
import json
import os
import socket
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from megatron_plugin.errors import LoadError
from megatron_plugin.stores import store_at, why_unserved
from megatron_plugin.stores.objects import addresses
from tests.support.proxy import self_signed

pytestmark = pytest.mark.cloud

SECRET = "the-clusters-own-token"
IMPERSONATION = "/v1/projects/-/serviceAccounts/trainer@example.test:generateAccessToken"


class Google(BaseHTTPRequestHandler):
    """Trades the secret for a federated token, and that for an account's. A GET echoes its token."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if self.path == "/token" and f"{SECRET}&" in f"{body}&":
            self.answer(200, {"access_token": "federated", "expires_in": 3600})
        elif self.path == IMPERSONATION and self.headers["Authorization"] == "Bearer federated":
            self.answer(200, {"accessToken": "impersonated", "expireTime": "2099-01-01T00:00:00Z"})
        else:
            self.answer(400, {"error": "invalid_grant", "error_description": body})

    def do_GET(self):
        self.answer(200 if self.path == "/bucket/note" else 404, self.headers["Authorization"])

    def answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body := json.dumps(content).encode())))
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", self.date_time_string())
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Google) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def use(tmp_path, monkeypatch):
    """Writes a credentials file of a kind. Every address that a client knows is then on 127.0.0.1."""
    tls, certificate = self_signed(tmp_path)
    real_lookup, strangers = socket.getaddrinfo, []

    def lookup(host, *rest, **keywords):
        if host != "127.0.0.1":
            strangers.append(host)
            raise socket.gaierror(f"{host} is not this test's")
        return real_lookup(host, *rest, **keywords)

    def use(kind, subject=SECRET):
        (tmp_path / "subject").write_text(subject)
        service = {"audience": "//test/pool", "token_url": f"https://{tokens}/token"}
        account = {"service_account_impersonation_url": f"https://{tokens}{IMPERSONATION}"}
        workload = service | {"type": "external_account", "subject_token_type": "jwt"}
        workload["credential_source"] = {"file": str(tmp_path / "subject")}
        user = service | {"type": "external_account_authorized_user", "refresh_token": subject}
        user |= {"client_id": "test", "client_secret": "test"}
        kinds = {
            "a workload": workload,
            "a workload as an account": workload | account,
            "a federated user": user,
            "impersonation": account | {"type": "impersonated_service_account", "source_credentials": user},
        }
        (tmp_path / "credentials.json").write_text(json.dumps(kinds[kind]))

    with serving(tls) as tokens, serving() as storage:
        for name in [name for name in os.environ if name.startswith("GOOGLE_")]:
            monkeypatch.delenv(name)
        variables = dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), storage)
        variables |= {"GOOGLE_BASE_URL": f"http://{storage}", "REQUESTS_CA_BUNDLE": str(certificate)}
        variables |= {"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "credentials.json")}
        for name, value in (variables | dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1")).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(socket, "getaddrinfo", lookup)
        yield use
    assert not strangers


@pytest.mark.parametrize(
    ("kind", "token"),
    [
        ("a workload", "federated"),
        ("a workload as an account", "impersonated"),
        ("a federated user", "federated"),
        ("impersonation", "impersonated"),
    ],
)
def test_the_bucket_gets_the_token_that_the_credentials_file_leads_to(use, kind, token):
    use(kind)
    assert json.loads(store_at("gs://bucket").read("note", 99)) == f"Bearer {token}"


def test_a_refused_token_is_named_and_not_quoted(use):
    use("a workload", f"{SECRET}-expired")
    with pytest.raises(LoadError, match="refused to give a token") as raised:
        store_at("gs://bucket").read("note", 99)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


def test_without_google_auth_the_url_is_left_to_the_framework_with_the_reason(use, monkeypatch):
    use("a workload")
    monkeypatch.setattr(addresses, "_is_installed", lambda package: package != "google.auth")
    assert not store_at("gs://bucket")
    assert "external_account credentials need google-auth" in why_unserved("gs://bucket")
