"""Generators over DataFrames: choosing one, fitting it, checking it and running it."""
