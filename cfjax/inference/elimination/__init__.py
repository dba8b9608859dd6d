"""Exact answers for discrete models, by variable elimination on the twin network."""
