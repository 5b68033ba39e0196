"""The client's retries, against a stand-in for the server on loopback."""

import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from glassloop.configs.schema import TeacherConfig
from glassloop.rollout.engines.vllm_client import ServerError, VllmClient


@pytest.fixture
def served():
    """A client, and the statuses that the server has still to answer with before it gives 200."""
    statuses = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status = statuses.pop(0) if statuses else 200
            if status == "hang":
                time.sleep(2)
                return
            self.send_response(status)
            self.end_headers()
            self.wfile.write(b'{"ok": true}')

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        config = TeacherConfig(url=f"http://127.0.0.1:{server.server_port}", timeout_s=1)
        with closing(VllmClient(config)) as client:
            yield client, statuses
        server.shutdown()


def ask(client):
    return client.ask("/", None, lambda answer: answer["ok"])


@pytest.mark.parametrize(("faults", "patience"), [([503, 429, 408], 60), (["hang"], 0.5)])
def test_failures_are_retried_for_a_time_that_starts_at_the_first(served, faults, patience):
    client, statuses = served
    client.retry_for_s = patience
    statuses += faults
    assert ask(client) and not statuses


def test_a_refusal_is_final_for_that_request_alone(served):
    client, statuses = served
    client.retry_for_s = 60
    statuses.append(400)
    with pytest.raises(ServerError, match="refused") as refusal:
        ask(client)
    assert refusal.value.status == 400 and ask(client)


@pytest.mark.parametrize(("patience", "attempts"), [(0, {1}), (0.5, {2, 3})])
def test_once_a_request_gives_up_no_other_is_sent(served, patience, attempts):
    client, statuses = served
    client.retry_for_s = patience
    statuses += [503] * 10
    for _ in range(2):
        with pytest.raises(ServerError, match=r"does not answer \(503"):
            ask(client)
    assert 10 - len(statuses) in attempts
