"""The entry point."""

import sys


def main() -> None:
    if (
        sys.argv[1:3] == ["run", "--"] and sys.argv[3:]
    ):  # a job does not wait for the other commands
        from graph_backend.jobs import process

        process.run(sys.argv[3:])
    from graph_backend.cli import app

    app.main()
