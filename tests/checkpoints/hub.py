"""A model hub on loopback, with one repository."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME = "example/tiny"
MAIN, OLDER = "a" * 40, "b" * 40


class Hub(ThreadingHTTPServer):
    """`folders` are its commits. A file in `statuses` gets that answer. Its 404 is bare, as a mirror's is."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folders, self.statuses, self.asked = {}, {}, []
        self.lists = False  # a mirror does not
        self.sent_whole = []
        self.error_headers = {}
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.lists and self.path.startswith(f"/api/models/{NAME}"):
            files = [{"rfilename": file.name} for file in self.server.folders[MAIN].iterdir()]
            self.reply(200, json.dumps({"id": NAME, "sha": MAIN, "siblings": files}).encode())
            return
        found = re.fullmatch(rf"/{NAME}/resolve/(\w+)/(.+)", self.path)
        revision, name = found.groups() if found else ("", "")
        commit = {"main": MAIN, "v1": OLDER}.get(revision, revision)
        folder = self.server.folders.get(commit)
        self.server.asked.append(name)
        status = self.server.statuses.get(name) or (200 if folder and (folder / name).is_file() else 404)
        if status != 200:
            self.reply(status, b"", self.server.error_headers)
            return
        content = (folder / name).read_bytes()
        headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"', "X-Repo-Commit": commit}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self.reply(206, content[int(part[1]) : int(part[2]) + 1], headers)
            return
        if self.command == "GET":
            self.server.sent_whole.append(name)
        self.reply(200, content, headers)

    def reply(self, status, content, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
