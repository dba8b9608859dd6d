"""Runs a program a node at a time, from NumPy, so that its length costs no compiling."""
