"""Draws of the noise that meet an event by construction."""
