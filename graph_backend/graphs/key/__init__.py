"""What a graph is found by: `ingredients.py` lists the key, and `reads.py` what a hit rechecks."""
