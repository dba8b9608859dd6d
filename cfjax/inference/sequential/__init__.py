"""Meets a long path of evidence one step at a time, by sequential Monte Carlo."""
