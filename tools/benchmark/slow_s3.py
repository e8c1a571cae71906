"""The few requests of S3 that the benchmarks make, each after a delay. moto would be too slow."""

import asyncio
import bisect
import multiprocessing
import socket
import time
from collections.abc import Callable

from aiohttp import web

REQUEST_SECONDS = 0.02


def start(make_files: Callable[[], dict[str, bytes]]) -> dict[str, str]:
    """Serves the bucket `graphs` on the loopback address. Returns the variables for a client."""
    listening = socket.create_server(("127.0.0.1", 0))
    multiprocessing.Process(target=_serve, args=[listening, make_files], daemon=True).start()
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{listening.getsockname()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",
        "no_proxy": "*",
    }


def _serve(listening: socket.socket, make_files: Callable[[], dict[str, bytes]]) -> None:
    files = make_files()
    names, now = sorted(files), time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())

    def listing(request: web.Request) -> web.Response:
        prefix = request.query["prefix"]
        first = bisect.bisect_right(names, request.query.get("continuation-token", prefix))
        found = [name for name in names[first : first + 1001] if name.startswith(prefix)]
        listed = "".join(
            f"<Contents><Key>{name}</Key><Size>{len(files[name])}</Size>"
            f"<LastModified>{now}</LastModified></Contents>"
            for name in found[:1000]
        )
        if len(found) > 1000:
            listed += f"<IsTruncated>true</IsTruncated><NextContinuationToken>{found[999]}"
            listed += "</NextContinuationToken>"
        return web.Response(text=f"<ListBucketResult>{listed}</ListBucketResult>")

    async def answer(request: web.Request) -> web.Response:
        await asyncio.sleep(REQUEST_SECONDS)
        if not (name := request.path.removeprefix("/graphs").lstrip("/")):
            return listing(request)
        if request.method == "PUT":
            if name not in files:
                bisect.insort(names, name)
            files[name] = await request.read()
            return web.Response()
        if name not in files:
            return web.Response(status=404, text="<Error><Code>NoSuchKey</Code></Error>")
        return web.Response(body=files[name][request.http_range])

    app = web.Application(client_max_size=2**30)
    app.router.add_route("*", "/{path:.*}", answer)
    web.run_app(app, sock=listening, print=None)
