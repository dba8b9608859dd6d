"""Exogenous Matching as Chen, Du and Tian (2024) published it."""
