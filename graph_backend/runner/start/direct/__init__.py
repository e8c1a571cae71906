"""A start with no model object, from what a full start has recorded."""
