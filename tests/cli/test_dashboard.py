"""Against a GraphQL server on loopback, which is also the proxy, so that no request can go elsewhere."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from megatron_plugin.cli import main
from megatron_plugin.timing.record import STEP_KEY, FailureRecord, LoadRecord, LocalSaveRecord, SaveRecord

KINDS = (SaveRecord, LocalSaveRecord, FailureRecord, LoadRecord)
KEYS = {key for kind in KINDS for key in kind.metric_keys().values()}
# One process, as importing W&B takes seconds.
CLIENT = """
import sys
from megatron_plugin.cli import main
print([main(["dashboard", project]) for project in sys.argv[1:]])
"""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps(self.answer(request["query"], request.get("variables") or {})).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def answer(self, query, given):
        views = self.server.views
        if "upsertView" in query and given["projectName"] == "read-only":
            return {"errors": [{"message": "permission denied"}]}
        if "upsertView" in query:
            self.server.upserts.append(given)
            view = given | {"id": given.get("id") or f"view{len(views)}", "updatedAt": "2026-01-01T00:00:00"}
            views[view["id"]] = view
            return {"data": {"upsertView": {"view": view, "inserted": not given.get("id")}}}
        if "allViews" in query:
            wanted = (given["name"], given["viewName"])
            edges = [{"node": v} for v in views.values() if (v["projectName"], v["name"]) == wanted]
            return {"data": {"project": None if given["name"] == "gone" else {"allViews": {"edges": edges}}}}
        return {"data": {"viewer": {"id": "user", "entity": "team", "username": "user"}}}

    def log_request(self, *arguments):
        self.server.requests.add((self.command, self.path))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.views, server.upserts, server.requests = {}, [], set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_second_run_updates_the_same_view_and_refusals_are_explained(server, tmp_path):
    url = f"http://127.0.0.1:{server.server_port}"
    variables = {
        **{
            name: value
            for name, value in os.environ.items()
            if not re.search("^WANDB|NETRC|PROXY", name, re.I)
        },
        **dict.fromkeys(("WANDB_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY"), url),
        **dict.fromkeys(("HOME", "WANDB_DIR", "WANDB_CONFIG_DIR"), str(tmp_path)),
        "NO_PROXY": "127.0.0.1",
        "WANDB_API_KEY": "0" * 40,
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
    }
    command = [sys.executable, "-c", CLIENT, "team/gpt", "team/gpt", "team/gone", "team/read-only"]
    child = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    link = f"{url}/team/gpt?nw=fastckpt"
    assert child.stdout.splitlines() == [f"Created {link}", f"Updated {link}", "[0, 0, 2, 2]"], child.stderr
    assert "`team/gone` not found" in child.stderr and "permission denied" in child.stderr
    assert server.requests == {("POST", "/graphql")}

    assert len(server.views) == 1 and [upsert.get("id") for upsert in server.upserts] == [None, "view0"]
    for upsert in server.upserts:
        sections = json.loads(upsert["spec"])["section"]["panelBankConfig"]["sections"]
        panels = [panel["config"] for section in sections for panel in section["panels"]]
        assert {panel["xAxis"] for panel in panels} == {STEP_KEY}
        assert sorted(key for panel in panels for key in panel["metrics"]) == sorted(KEYS - {STEP_KEY})


def test_a_dry_run_prints_every_metric_without_wandb(capsys, monkeypatch):
    for name in ("wandb", "wandb_workspaces"):
        monkeypatch.setitem(sys.modules, name, None)
    assert main(["dashboard", "team/gpt", "--dry-run"]) == 0
    assert set(re.findall(r"ckpt/\w+", capsys.readouterr().out)) == KEYS
    assert main(["dashboard", "team/gpt"]) == 2
    assert "pip install wandb-workspaces" in capsys.readouterr().err


@pytest.mark.parametrize("project", ["gpt", "team/", "team/gpt/run", "team/gpt?nw=1"])
def test_the_project_must_come_with_its_entity(capsys, project):
    assert main(["dashboard", project, "--dry-run"]) == 2
    assert "expected ENTITY/PROJECT" in capsys.readouterr().err
