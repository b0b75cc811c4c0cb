"""Serving `ledger_service.py`, and the events between it and a test."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx

from benchmarks import servers
from tests.waiting import eventually

MODULE = "tests.serving.bentoml.class_service.ledger_service"


class Ledger:
    def __init__(self, server, http, events, workers, pool):
        self.server = server
        self.http = http
        self.events = events
        self.workers = workers
        self.pool = pool

    def post(self, route, headers=None, **body):
        return self.http.post(route, json=body, headers=headers)

    def begin(self, route, headers=None, **body):
        return self.pool.submit(self.post, route, headers, **body)

    def connect(self, route, **body):
        """A client that can leave."""
        address = urlsplit(self.server.url)
        connection = socket.create_connection((address.hostname, address.port))
        data = json.dumps(body)
        connection.sendall(f"POST {route} HTTP/1.1\r\nhost: a\r\ncontent-length: {len(data)}\r\n\r\n{data}".encode())
        return connection

    def noted(self, name):
        file = self.events / f"{name}.log"
        return file.read_text().splitlines() if file.exists() else []

    def holders(self, name, count=1):
        """The processes in which that many calls wait for the event."""
        eventually(lambda: len(self.noted(name)) >= count)
        return [int(pid) for pid in self.noted(name)]

    def let(self, name):
        (self.events / name).touch()

    def calls(self, method):
        """Those that run, and those that wait."""
        rows = [row for row in self.http.get("/status").json() if row["method"] == method]
        return sum(row["running"] for row in rows), sum(sum(row["waiting"].values()) for row in rows)


@contextlib.contextmanager
def serving(events, workers, service="Ledger", **variables):
    with (
        ThreadPoolExecutor(16) as pool,
        servers.bentoml(f"{MODULE}:{service}", EVENTS=events, WORKERS=workers, **variables) as server,
        httpx.Client(base_url=server.url, timeout=60) as http,
    ):
        yield Ledger(server, http, events, workers, pool)
