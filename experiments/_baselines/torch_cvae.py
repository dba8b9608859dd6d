"""cfjax's default CVAE in PyTorch, for timing: the same networks, loss, batches and schedule.

Parameters have an axis of seeds, so that it can train them together too.
"""

import math

import numpy as np
import torch

from cfjax.generators import CVAE


class _MLP(torch.nn.Module):
    """One hidden layer, whose input also goes to the last."""

    def __init__(self, seeds: int, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        shapes = (inputs, hidden), (hidden + inputs, outputs)
        self.w0, self.w1 = (
            torch.nn.Parameter(torch.randn(seeds, *shape) * (2 / sum(shape)) ** 0.5)
            for shape in shapes
        )
        self.b0, self.b1 = (torch.nn.Parameter(torch.zeros(seeds, 1, n)) for _, n in shapes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = torch.baddbmm(self.b0, x, self.w0).tanh()
        return torch.baddbmm(self.b1, torch.cat([hidden, x], -1), self.w1)


class _CVAE(torch.nn.Module):
    """Rows hold the affected columns, which are continuous, and then all that is given."""

    def __init__(self, seeds: int, size: int, design: CVAE) -> None:
        super().__init__()
        self.moved, latent = int(design.layout.affected.sum()), design.latent_size
        self.encoder = _MLP(seeds, size, design.encoder_hidden[0], 2 * latent)
        self.decoder = _MLP(seeds, latent + size - self.moved, design.decoder_hidden[0], self.moved)
        self.log_scale = torch.nn.Parameter(torch.zeros(seeds, 1, self.moved))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """Each seed's negative evidence lower bound."""
        mean, log_variance = self.encoder(rows).chunk(2, -1)
        u = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        outputs = self.decoder(torch.cat([u, rows[..., self.moved :]], -1))
        scale = 0.01 + self.log_scale.exp()
        errors = ((rows[..., : self.moved] - outputs) / scale).square() / 2 + scale.log()
        divergence = (mean.square() + log_variance.exp() - log_variance - 1) / 2
        return (errors.sum(-1) + divergence.sum(-1)).mean(-1)


def train(design: CVAE, train: tuple, held_out: tuple, device: str) -> np.ndarray:
    """Each seed's best held-out loss. The rows and groups have a first axis of seeds."""

    def tensor(x: np.ndarray, a: np.ndarray) -> torch.Tensor:
        moved = design.layout.affected
        rows = np.concatenate([x[..., moved], x[..., ~moved], a[..., None]], -1)
        return torch.tensor(rows, dtype=torch.float32, device=device)

    rows, held, training = tensor(*train), tensor(*held_out), design.training
    assert training is not None
    (seeds, count, size), steps = rows.shape, training.steps_per_epoch or 1
    model = _CVAE(seeds, size, design).to(device)
    adam = torch.optim.Adam(model.parameters(), training.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, training.epochs * steps)
    best = torch.full((seeds,), math.inf, device=device)
    kept, own = [p.detach().clone() for p in model.parameters()], torch.arange(seeds)[:, None]
    for _ in range(training.epochs):
        for batch in rows[own, torch.randint(count, (steps, seeds, training.batch_size))]:
            adam.zero_grad()
            model(batch).sum().backward()
            adam.step()
            schedule.step()
        with torch.no_grad():
            better = (loss := model(held)) < best
            best = torch.where(better, loss, best)
            for old, new in zip(kept, model.parameters(), strict=True):
                old[better] = new[better]
    return best.cpu().numpy()
