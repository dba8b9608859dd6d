"""From weighted draws to an estimate, its error and its checks."""
