"""`graph-cache list --remote` on S3, at 1,000 and 10,000 entries and 20 ms for a request.

The peer is s3fs alone, which lists the same files and fetches them side by side, and parses none.
"""

import asyncio
import bisect
import multiprocessing
import os
import socket
import subprocess
import sys
from collections.abc import Callable

from aiohttp import web
from measuring import Target, arguments, in_turns, report

from graph_backend.cache.key import GraphKey
from graph_backend.cache.kinds.graph import PROGRAM, CallingConvention, GraphRecord
from graph_backend.cache.record import blobs_of
from graph_backend.cache.signing import SignedDocument

COUNTS = (1000, 10000)
REQUEST_SECONDS = 0.02
PEER = """
import s3fs, sys
files = s3fs.S3FileSystem(config_kwargs={"max_pool_connections": 32})
pages, names = {"Bucket": "graphs", "Prefix": sys.argv[1] + "/"}, []
while True:
    page = files.call_s3("list_objects_v2", **pages)
    names += ["graphs/" + each["Key"] for each in page["Contents"]]
    if not page["IsTruncated"]:
        break
    pages["ContinuationToken"] = page["NextContinuationToken"]
assert all(type(x) is bytes for x in files.cat_ranges(names, 0, 2**22, batch_size=128))
"""


def document(number: int) -> tuple[str, bytes]:
    """A signed entry of about 20 kB, which is the size of a small model's."""
    key = GraphKey({"copy": str(number), **{f"model.layers.{n}": str(n) for n in range(700)}})
    calling = CallingConvention(
        weights=[], written_inputs=[], written_attributes=[], precision="", output_form=""
    )
    record = GraphRecord(
        key=key.digest,
        id=key.entry_id({}),
        compiler="fx",
        created=0,
        compile_seconds=0,
        ingredients=dict(key.ingredients),
        files=blobs_of({PROGRAM: b""}),
        calling=calling,
    )
    signed = SignedDocument.of(record.encode(), record.blobs, lambda blob: [b""], None)
    return record.name, signed.encode()


def serve(listening: socket.socket) -> None:
    """The two requests of S3 that a listing makes. moto would be slower than its client."""
    documents = [document(number) for number in range(max(COUNTS))]
    files = {f"{n}/ascend-graph/{name}": data for n in COUNTS for name, data in documents[:n]}
    names = sorted(files)

    async def answer(request: web.Request) -> web.Response:
        await asyncio.sleep(REQUEST_SECONDS)
        if name := request.path.removeprefix("/graphs").lstrip("/"):
            return web.Response(body=files[name])
        prefix = request.query["prefix"]
        first = bisect.bisect_right(names, request.query.get("continuation-token", prefix))
        found = [name for name in names[first : first + 1001] if name.startswith(prefix)]
        listed = "".join(
            f"<Contents><Key>{name}</Key><Size>{len(files[name])}</Size>"
            "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
            for name in found[:1000]
        )
        more = f"<IsTruncated>{str(len(found) > 1000).lower()}</IsTruncated>"
        more += f"<NextContinuationToken>{found[:1000][-1]}</NextContinuationToken>"
        return web.Response(text=f"<ListBucketResult>{listed}{more}</ListBucketResult>")

    app = web.Application()
    app.router.add_get("/{path:.*}", answer)
    web.run_app(app, sock=listening, print=None)


def python(lines: int, *given: object) -> Callable[[int], None]:
    def run(_: int) -> None:
        printed = subprocess.check_output([sys.executable, *map(str, given)])
        assert printed.count(b"\n") == lines

    return run


def main() -> None:
    given = arguments(__doc__).parse_args()
    listening = socket.create_server(("127.0.0.1", 0))
    multiprocessing.Process(target=serve, args=[listening], daemon=True).start()
    os.environ |= {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{listening.getsockname()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "*",
    }
    calls = {}
    for count in COUNTS:
        command = ["-m", "graph_backend.cli", "list", "--remote", f"s3://graphs/{count}"]
        calls[f"ours {count}"] = python(count + 1, *command)
        calls[f"s3fs {count}"] = python(0, "-c", PEER, count)
    calls[f"s3fs {COUNTS[0]}"](0)  # it waits until the server has made its files
    times = in_turns(calls, given.rounds)
    ms = {name: figures["median"] for name, figures in times.items()}
    targets = []
    for count in COUNTS:
        ours, in_a_row = ms[f"ours {count}"], count * REQUEST_SECONDS * 1000
        targets.append(Target(f"{count}, against s3fs", ours / ms[f"s3fs {count}"], at_most=1.5))
        targets.append(Target(f"{count}, against one after another", ours / in_a_row, at_most=0.2))
    report({"ms": times}, targets, given.output)


if __name__ == "__main__":
    main()
