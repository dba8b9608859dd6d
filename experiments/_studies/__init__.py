"""The measurements and figures of the experiments."""
