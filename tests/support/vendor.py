"""Vendors' wheels, fetched and unpacked under `.vendor` but never installed."""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import filelock

HOME = Path(__file__).resolve().parents[2] / ".vendor"


def wheel(name, release, **build_variables):
    """With `build_variables`, a release that has no wheel is built from its source."""

    def fetch(target):
        source = "--no-build-isolation" if build_variables else "--only-binary=:all:"
        options = "-q", "--no-deps", source, "--wheel-dir", target.parent
        command = [sys.executable, "-m", "pip", "wheel", *options, f"{name}=={release}"]
        subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | build_variables)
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
