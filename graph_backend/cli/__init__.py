"""The `graph-cache` command: parse and print. Only commands that load a model import torch."""
