"""From a model to cached graphs. Start reading at `pipeline.py`."""
