"""From rows to mechanisms, with the error of their fit."""
