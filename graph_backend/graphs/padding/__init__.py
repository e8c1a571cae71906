"""Deciding, with no tolerance, which smaller batches a graph is right for. See `sizes.py`."""
