"""A small serving loop over transformers' own model classes."""
