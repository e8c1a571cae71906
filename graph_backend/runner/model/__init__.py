"""A model of transformers, with paged attention in place of its own."""
