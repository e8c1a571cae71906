"""Files by name: in a folder, or at a URL. `base.py` has what a store asks of them."""
