"""Which generators to fit to a table, and why."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from cfjax.generators import registry
from cfjax.generators.base import Generator
from cfjax.generators.tabular import dependence, linear_ild, regressions, stages
from cfjax.generators.tabular.ordering import Orders
from cfjax.generators.tabular.rows import held_out, resample, stratified
from cfjax.generators.transport import context
from cfjax.generators.triangular import TriangularFlow
from cfjax.tables import Column, Layout, association

_FEWEST_ROWS, _MOST_ROWS, _SEARCH_ROWS = 200, 20_000, 6_000
_MOST_SPARSITY, _RESTARTS = 3, 5
_MOST_SEARCHED, _MOST_MIXED = 20, 100  # columns, for the order and for ILD
_CLEAR = 3.0  # standard errors


class Plan(NamedTuple):
    """A method's name, the stages that make it up, and why it was chosen."""

    method: str
    generators: tuple[stages.Design, ...]
    reason: str

    @property
    def has_networks(self) -> bool:
        """Whether it is one triangular flow of networks, the most flexible kind."""
        return isinstance(self.generators[0], TriangularFlow)


def _differs(column: Column, x: np.ndarray, a: np.ndarray) -> bool:
    """Whether the groups differ in a discrete column's coordinates `x`, at the 5% level."""
    if column.edges:
        return bool(stats.kruskal(*(x[a == g, 0] for g in np.unique(a))).pvalue < 0.05)
    return association.differs(
        association.counts(x.argmax(axis=1) if column.levels else x[:, 0], a), 0.05
    )


class Planner:
    """Makes plans for the rows `x`, in `layout`, of the groups `a`."""

    def __init__(self, seed: int, layout: Layout, x: np.ndarray, a: np.ndarray) -> None:
        self.seed, self.layout, self.num_groups = seed, layout, int(a.max()) + 1
        self.rng = np.random.default_rng(seed)
        self.smooth = stages.smooth_layout(layout)
        self.names = [c.name for c in layout.columns if c.affected and not c.discrete]
        discrete = {
            column.name: (column, x[:, span])
            for column, span in zip(layout.columns, layout.slices, strict=True)
            if column.affected and column.discrete
        }
        strengths = {name: dependence.with_group(own, a) for name, (_, own) in discrete.items()}
        self.spared = [name for name, pair in discrete.items() if _differs(*pair, a)]
        # The columns that the group changes most come first, and the others follow them.
        self.discrete = sorted(strengths, key=lambda name: -strengths[name])
        self.is_small = (
            len(a) <= regressions.MOST_ROWS and layout.size <= regressions.MOST_COORDINATES
        )
        sample = stratified(self.rng, a, _MOST_ROWS)
        self.x, self.a = x[sample], a[sample]
        numeric = layout.mask("continuous")
        moved = layout.affected & stages.coordinates(layout, self.smooth) if self.smooth else []
        self.values, self.given = self.x[:, moved], self.x[:, ~layout.affected]
        self.context = context(self.given, numeric[~layout.affected])

    def named(self, method: str | Callable[[Layout, int], Generator]) -> Plan:
        """The plan for a method that the user names."""
        reason = "it was asked for"
        if not isinstance(method, str):
            generator = method(self.layout, self.num_groups)
            return Plan(type(generator).__name__, (generator,), reason)
        if method == "triangular":
            reason += ". With no order given, it takes the one that fits best"
            return self.ordered(self.best_order(), reason)
        if method not in stages.SMOOTH:
            return Plan(method, (registry.make(method, self.layout, self.num_groups),), reason)
        return self._staged(method, reason)

    def ordered(self, order: Sequence[str], reason: str, *, plain: bool = False) -> Plan:
        """A triangular flow through every affected column. A `plain` one has no networks."""
        flow = stages.flow(self.layout, self.num_groups, order, self.spared, plain)
        return Plan("triangular", (flow,), reason)

    def best_order(self) -> list[str]:
        """The smooth columns in the order that fits best, and then the discrete ones."""
        places = self._search()[1] if self._can_search else range(len(self.names))
        return [*(self.names[place] for place in places), *self.discrete]

    def auto(self) -> Plan:
        """The sparsest ILD that the data support; else an order that they do; else transport."""
        if not self.names:
            reason = "no affected column is smooth, so each follows those more tied to the group"
            return self.ordered(self.discrete, reason, plain=self.is_small)
        if len(self.names) < 2 or len(self.a) < _FEWEST_ROWS:
            reason = "there are too few smooth columns, or rows, to support a sharper model"
            return self._staged("transport", reason)
        sparsity, about_ild = self._try_ild()
        if sparsity:
            return self._staged("ild_linear", about_ild, sparsity=sparsity)
        order, about_order = self._try_order()
        if order:
            return self.ordered([*order, *self.discrete], f"{about_ild}, but {about_order}")
        return self._staged("transport", f"{about_ild}, and {about_order}")

    def _staged(self, method: str, reason: str, **settings: int) -> Plan:
        generators: list[stages.Design] = []
        if self.smooth:
            generators.append(stages.SMOOTH[method](self.smooth, self.num_groups, **settings))
        if self.discrete:
            generators += self.ordered(self.discrete, "", plain=self.is_small).generators
        return Plan(method, tuple(generators), reason)

    def _try_ild(self) -> tuple[int, str]:
        """The least sparsity that fits, is stable and matches the groups, or 0; and why."""
        rows, size = (self.values, self.given, self.a), len(self.names)
        if size > _MOST_MIXED:
            return 0, f"ILD is not tried on more than {_MOST_MIXED} columns"

        def fit(chosen: np.ndarray | slice, sparsity: int) -> linear_ild.LinearILD:
            x, w, a = (part[chosen] for part in rows)
            return linear_ild.fit(self.rng, x, w, a, sparsity)

        test = held_out(self.rng, self.a, len(self.a) // 4)
        tested = [part[test] for part in rows]
        flexible = fit(~test, size).log_density(*tested)
        # Two groups' covariances nearly always agree outside half of the directions.
        most = np.clip(size // (3 if self.num_groups == 2 else 2), 1, _MOST_SPARSITY)
        for sparsity in range(1, most + 1):
            gaps = flexible - fit(~test, sparsity).log_density(*tested)
            if gaps.mean() <= np.clip(2.5 * gaps.std() / len(gaps) ** 0.5, 0.01, 0.03):
                break
        else:
            return 0, "no sparse ILD fits held-out rows as well as a flexible model"

        model, name = fit(slice(None), sparsity), f"ILD with sparsity {sparsity}"
        others = (self.a + self.rng.integers(1, self.num_groups, len(self.a))) % self.num_groups
        moved, (transported, codes) = model.move(*rows, others), self._transport(others)
        restarts = (fit(resample(self.rng, self.a), sparsity) for _ in range(_RESTARTS))
        scatter = np.mean([abs(restart.move(*rows, others) - moved) for restart in restarts])
        ratio = scatter / (abs(moved - transported).mean() + 1e-9)
        if ratio > 0.65:
            return (
                0,
                f"{name} fits, but its restarts agree with it no better than transport does",
            )
        alike = model.move(*rows[:2], self.a, 0 * self.a) - self.given @ model.slopes @ model.colour
        limit = max(dependence.mismatch(codes, self.a), 0) + _CLEAR
        if dependence.mismatch(alike, self.a) > limit:
            return 0, f"{name} matches the groups less well than transport"
        return sparsity, (
            f"{name} is within {max(gaps.mean(), 0):.3f} nats of a flexible model on held-out "
            f"rows, and {_RESTARTS} restarts agree to {ratio:.0%} of its distance from transport"
        )

    def _transport(self, to: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The smooth columns in the groups `to`, and at the barycentre."""
        generator = self._staged("transport", "").generators[0]
        stage = stages.fit(self.seed, generator, self.layout, self.x, self.a)
        rows, noise = ([stage], self.layout, self.x, self.a), self.x[:, :0]
        moved, codes = stages.move(*rows, to, noise), stages.codes(*rows, noise)
        own, affected = stages.coordinates(self.layout, generator.layout), generator.layout.affected
        return moved[:, own][:, affected], codes[:, affected]

    @property
    def _can_search(self) -> bool:
        return 2 <= len(self.names) <= _MOST_SEARCHED and len(self.a) >= _FEWEST_ROWS

    def _search(self) -> tuple[Orders, list[int]]:
        rows = stratified(self.rng, self.a, _SEARCH_ROWS)
        orders = Orders(self.values[rows], self.context[rows], self.a[rows])
        starts = (self.rng.permutation(len(self.names)).tolist() for _ in range(3))
        return orders, min(map(orders.improve, starts), key=orders.total)

    def _try_order(self) -> tuple[list[str], str]:
        """The order that the data single out, if they do and it matters; and why."""
        if not self._can_search:
            return [], f"no order is searched for among more than {_MOST_SEARCHED} columns"
        inputs = np.column_stack([self.context, np.eye(self.num_groups)[self.a]])
        residual = self.values - inputs @ np.linalg.lstsq(inputs, self.values)[0]
        if dependence.copula_mismatch(residual, self.a) < _CLEAR:
            return [], "the groups differ only column by column"
        orders, order = self._search()
        gain = orders.total(order[::-1]) - orders.total(order)
        noise = orders.noise(order)
        chance = 0.03 + 0.7 * np.sqrt(len(order) / len(noise))
        if gain < max(chance, 3 * dependence.between_columns(noise)):
            return [], "the data single out no causal order"
        names = [self.names[place] for place in order]
        return names, (
            f"the order {' → '.join(names)} leaves nearly independent noise, and fits {gain:.2f} "
            "nats better than its reverse"
        )
