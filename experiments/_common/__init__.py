"""Flags, jobs and output, which every experiment uses."""
