"""Talking to the service of `probe_service.py`."""

import json

SERVICE = "tests.serving.probe_service:Service"
EVENTS = {"Accept": "text/event-stream"}


def report(http):
    return http.post("/report", json={}).json()


def events(reply):
    """The name and the data of each server-sent event."""
    found = []
    for text in filter(None, reply.text.split("\n\n")):
        fields = dict(line.split(": ", 1) for line in text.split("\n"))
        found.append((fields.get("event"), json.loads(fields["data"])))
    return found
