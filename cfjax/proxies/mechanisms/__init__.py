"""The kinds of mechanism that a proxy is made of."""
