"""A model hub on loopback, whose branch `main` moves while it is being read."""

import contextlib
import hashlib
import http.server
import threading
from urllib.parse import urlsplit


@contextlib.contextmanager
def serving(commits, mains):
    """`commits` maps each to its folder. Each file asked of `main` takes the next of `mains`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = urlsplit(self.path).path
            revision, _, name = path.partition("/resolve/")[2].partition("/")
            commit = mains.pop(0) if revision == "main" else revision
            is_there = commit in commits and (commits[commit] / name).is_file()
            content = (commits[commit] / name).read_bytes() if is_there else b""
            self.send_response(200 if is_there else 404)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("Content-Length", str(len(content)))
            if not is_there:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
