"""Networks, flows and the training loop."""

from cfjax.nn.training import DivergenceError, Training

__all__ = ["DivergenceError", "Training"]
