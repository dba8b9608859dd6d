"""Partial identification: the range of answers that the data allow."""
