"""Queries that run together, on one compiled program."""
