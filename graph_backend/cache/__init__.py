"""What is stored, and where. Start reading at `record.py` and `store.py`. Imports no torch."""
