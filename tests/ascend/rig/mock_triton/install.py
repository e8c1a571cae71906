"""Imported at the end of `import triton`."""

from mock_triton import language, launching

language.install()
launching.install()
