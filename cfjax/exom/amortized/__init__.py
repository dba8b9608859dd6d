"""Our proposal: a truncated sampler, steered by a network that serves every box."""
