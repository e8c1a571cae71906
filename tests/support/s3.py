"""An S3 server on the loopback address, which can be as strict as Huawei's OBS."""

import contextlib
import logging
import threading

ENDPOINT = "obs.test"
# A prelude that finds the bucket's own host name here, and no other name anywhere.
RESOLVING = f"""
import socket
real = socket.getaddrinfo
def resolve(host, *rest, **more):
    assert host == "127.0.0.1" or host.endswith({ENDPOINT!r}), host
    return real("127.0.0.1", *rest, **more)
socket.getaddrinfo = resolve
"""


def settings(port, host="127.0.0.1"):
    return {
        "AWS_ENDPOINT_URL": f"http://{host}:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "*",
        "no_proxy": "*",
    }


class Server:
    """moto, with the bucket `graphs`. `before` sees each request, and may answer with an error."""

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto, self.before = create_backend_app("s3"), lambda request: None
        assert self._moto.test_client().put("/graphs").status_code == 200
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.port = self._server.port

    @contextlib.contextmanager
    def running(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        try:
            yield self
        finally:
            self._server.shutdown()

    def _answer(self, request, start_response):
        if not (refusal := self.before(request)):
            return self._moto(request, start_response)
        status, code, message = refusal
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        start_response(f"{status} Refused", [("Content-Type", "application/xml")])
        return [f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()]


def as_obs(request):
    """OBS takes no path-style address, and none of the checksums that the client has by default."""
    bucket, _, rest = request["HTTP_HOST"].partition(".")
    if not rest.startswith(ENDPOINT):
        return 404, "NoSuchKey", "The specified key does not exist."
    if any(name.startswith(("HTTP_X_AMZ_SDK_CHECKSUM", "HTTP_X_AMZ_CHECKSUM")) for name in request):
        return 400, "XAmzContentSHA256Mismatch", "The provided header does not match."
    request["HTTP_HOST"] = "127.0.0.1"
    for name in ("PATH_INFO", "RAW_URI", "REQUEST_URI"):
        request[name] = f"/{bucket}{request[name]}"
    return None
