"""Vendors' wheels, fetched and unpacked under `.vendor` but never installed."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import filelock

HOME = Path(__file__).resolve().parents[2] / ".vendor"


def wheel(name, release):
    def fetch(target):
        download = ["download", "-q", "--no-deps", "--only-binary=:all:", "-d", target.parent]
        command = [sys.executable, "-m", "pip", *download, f"{name}=={release}"]
        subprocess.run(command, check=True, stdout=sys.stderr)
        with zipfile.ZipFile(next(target.parent.glob("*.whl"))) as archive:
            archive.extractall(target)

    return made(f"{name}-{release}-{sys.implementation.cache_tag}", fetch)


def made(name, make):
    if not (path := HOME / name).exists():
        HOME.mkdir(exist_ok=True)
        with filelock.FileLock(f"{path}.lock"), tempfile.TemporaryDirectory(dir=HOME) as scratch:
            if not path.exists():
                make(Path(scratch, name))
                Path(scratch, name).rename(path)
    return path
