"""Connections that idle, stall or meet a stopping server, through `bentoml serve`."""

import contextlib
import json
import socket

import httpx
import psutil
import pytest

from benchmarks import servers
from tests.serving.probing import SERVICE, report
from tests.waiting import eventually

pytestmark = pytest.mark.slow


def connect(server, sent=b""):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=60)
    connection.sendall(sent)
    return connection


def post(route, body=b"{}", length=None):
    head = f"POST {route} HTTP/1.1\r\nHost: here\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body


def read_to_end(connection):
    with connection, connection.makefile("rb") as file:
        return file.read()


def is_refused(server):
    try:
        connect(server).close()
    except ConnectionRefusedError:
        return True
    except ConnectionResetError:
        pass
    return False


def workers(server):
    return psutil.Process(server.process.pid).children()


def test_no_connection_outlives_the_timeout_and_bodies_share_one_budget():
    with servers.bentoml(SERVICE, BENTOBELT_TIMEOUT_S=3, BENTOBELT_MAX_BODY_BYTES=2**20) as server:
        large = b"{}" + b" " * (2**20 - 2)
        unread = connect(server, post("/flood"))
        idle = [connect(server), connect(server, b"POST /work HT"), connect(server, post("/work") + b"GET /li")]
        half_sent = connect(server, post("/work", b"{", length=2))
        replies = [connect(server, post("/work", large[:-1], length=len(large))) for _ in range(9)]

        assert sorted(read_to_end(each)[9:12] for each in replies) == [b"429"] * 2 + [b"504"] * 7
        assert [read_to_end(each)[:12] for each in idle] == [b"", b"", b"HTTP/1.1 200"]
        assert b"timeout_s" in read_to_end(half_sent)
        with unread:
            eventually(
                lambda: all(each.status == "LISTEN" for one in workers(server) for each in one.net_connections())
            )
        assert httpx.post(f"{server.url}/work", content=large).status_code == 200

        with connect(server) as endless_head, contextlib.suppress(ConnectionError):
            endless_head.sendall(b"GET /livez HTTP/1.1\r\nLong: " + b"a" * (2**20 + 2**10))
            assert b"headers are over the limit" in endless_head.recv(999)
        assert "Traceback" not in server.log


def test_a_stopping_server_refuses_new_connections_and_answers_those_that_are_open():
    with servers.bentoml(SERVICE) as server, httpx.Client(base_url=server.url) as http:
        running = connect(server, post("/wait"))
        eventually(lambda: report(http)["waiting"])
        kept_alive = connect(server, post("/work"))
        assert kept_alive.recv(999).startswith(b"HTTP/1.1 200")
        server.process.terminate()
        eventually(lambda: is_refused(server))
        kept_alive.sendall(post("/work"))
        head, _, body = read_to_end(kept_alive).rpartition(b"\r\n\r\n")
        assert b"connection: close" in head
        assert json.loads(body)["error"]["message"] == "the server is stopping"
        running.close()
        assert server.process.wait(60) == 0


@pytest.mark.parametrize("ready", ["/readyz", None])
def test_a_worker_ends_and_frees_the_port_when_its_supervisor_is_killed(ready):
    with servers.bentoml(SERVICE, ready=ready) as server:
        (worker,) = eventually(lambda: [each for each in workers(server) if "--fd" in each.cmdline()])
        try:
            server.process.kill()
            eventually(lambda: is_refused(server))
            with contextlib.suppress(psutil.NoSuchProcess):
                eventually(lambda: worker.status() == psutil.STATUS_ZOMBIE)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
