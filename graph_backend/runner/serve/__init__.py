"""Requests, batches, sampling and text."""
