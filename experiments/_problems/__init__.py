"""Models, events and tables whose true answers are known."""
