"""A model hub on loopback, with one repository."""

import hashlib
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
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        found = re.fullmatch(rf"/{NAME}/resolve/(\w+)/(.+)", self.path)
        revision, name = found.groups() if found else ("", "")
        commit = {"main": MAIN, "v1": OLDER}.get(revision, revision)
        folder = self.server.folders.get(commit)
        self.server.asked.append(name)
        status = self.server.statuses.get(name) or (200 if folder and (folder / name).is_file() else 404)
        content = (folder / name).read_bytes() if status == 200 else b""
        self.send_response(status)
        if status == 200:
            self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
            self.send_header("X-Repo-Commit", commit)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
