"""This suite runs the vendor's real Triton on the mock NPU: `make test-triton`."""

import shutil

import pytest

if shutil.which("bishengir-compile") is None:
    raise pytest.UsageError("these tests need the vendor's Triton: make test-triton")
