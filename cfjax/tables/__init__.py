"""How the columns of a table lie in an array."""

from cfjax.tables.layout import Column, Layout

__all__ = ["Column", "Layout"]
