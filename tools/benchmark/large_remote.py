"""`graph-cache list --remote` on S3, at 1,000 and 10,000 entries and 20 ms for a request.

The peer is s3fs alone, which lists the same files and fetches them side by side, and parses none.
"""

import os
import subprocess
import sys
from collections.abc import Callable

import slow_s3
from measuring import Target, arguments, in_turns, report

from graph_backend.cache.key import GraphKey
from graph_backend.cache.kinds.graph import PROGRAM, CallingConvention, GraphRecord
from graph_backend.cache.record import blobs_of
from graph_backend.cache.signing import SignedDocument

COUNTS = (1000, 10000)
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


def files() -> dict[str, bytes]:
    documents = [document(number) for number in range(max(COUNTS))]
    return {f"{n}/ascend-graph/{name}": data for n in COUNTS for name, data in documents[:n]}


def python(lines: int, *given: object) -> Callable[[int], None]:
    def run(_: int) -> None:
        printed = subprocess.check_output([sys.executable, *map(str, given)])
        assert printed.count(b"\n") == lines

    return run


def main() -> None:
    given = arguments(__doc__).parse_args()
    os.environ |= slow_s3.start(files)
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
        ours, in_a_row = ms[f"ours {count}"], count * slow_s3.REQUEST_SECONDS * 1000
        targets.append(Target(f"{count}, against s3fs", ours / ms[f"s3fs {count}"], at_most=1.5))
        targets.append(Target(f"{count}, against one after another", ours / in_a_row, at_most=0.2))
    report({"ms": times}, targets, given.output)


if __name__ == "__main__":
    main()
