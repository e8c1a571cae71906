"""Model hubs on loopback: Hugging Face's, whose `main` moves as it is read, and ModelScope."""

import contextlib
import hashlib
import http.server
import json
import threading
from urllib.parse import parse_qs, urlsplit


class _Quiet(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


def serving(commits, mains):
    """`commits` maps each to its folder. Each file asked of `main` takes the next of `mains`."""

    class Handler(_Quiet):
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

    return _served(Handler)


@contextlib.contextmanager
def modelscope(folders, home, refused=()):
    """`folders` maps each model's name to its files. Gives the variables that a client needs."""

    class Handler(_Quiet):
        def do_HEAD(self):
            url = urlsplit(self.path)
            name, _, asked = url.path.removeprefix("/api/v1/models/").partition("/re")
            [file], files = parse_qs(url.query).get("FilePath", [""]), {}
            for path in folders[name].iterdir() if name in folders else ():
                files[path.name] = path.read_bytes()
            listed = [
                {"Name": each, "Path": each, "Type": "blob", "Size": len(content), "Revision": "1"}
                | {"Sha256": hashlib.sha256(content).hexdigest()}
                for each, content in files.items()
            ]
            branches = {"Branches": [{"Revision": "master", "CreatedAt": 0}], "Tags": []}
            data = {"RevisionMap": branches} if asked == "visions" else {"Files": listed}
            reply = {"Code": 200, "Success": True, "Message": "success", "Data": data}
            content = files.get(file) or json.dumps(reply).encode()
            self.send_response(200 if files and file not in refused else 404)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

    with _served(Handler) as address:
        yield {
            "VLLM_USE_MODELSCOPE": "true",
            **dict.fromkeys(("MODELSCOPE_ENDPOINT", "MODELSCOPE_DOMAIN"), address),
            **dict.fromkeys(("MODELSCOPE_CACHE", "MODELSCOPE_HOME", "HOME"), home),
            # Otherwise the client asks which cloud it is in.
            **dict.fromkeys(
                ("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "INTRA_CLOUD_ACCELERATION"), "false"
            ),
            "MODELSCOPE_API_MAX_RETRIES": 0,
            "HF_ENDPOINT": address,
        }


@contextlib.contextmanager
def _served(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
