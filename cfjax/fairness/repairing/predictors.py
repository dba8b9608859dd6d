"""The predictors that a repair chooses among: the model, PCF, the networks and a constant."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from cfjax.fairness import models, worlds
from cfjax.fairness.models import Outputs
from cfjax.fairness.repairing.network import PENALTIES, Lesson, Networks
from cfjax.fairness.worlds import Table
from cfjax.generators.tabular.fitted import Fitted
from cfjax.tables.schema import by_name

NAMES = ("the model", "PCF", *(f"a network with λ = {x:g}" for x in PENALTIES))
NAMES += ("a network of the unaffected columns", "a constant")
MODEL, PCF = 0, 1
_FAR = 6.0  # standard deviations


class Scale(NamedTuple):
    """The mean and the spread of each of a model's numbers, and whether it is a probability."""

    centre: np.ndarray
    spread: np.ndarray
    is_share: np.ndarray

    @classmethod
    def of(cls, model: Outputs, values: np.ndarray) -> Self:
        each = model.split(values)
        spreads = [np.sqrt(x.var(axis=0).mean()) or 1.0 for x in each]
        shares = [models.are_probabilities(x) for x in each]
        sizes = [part.size for part in model.parts]
        return cls(values.mean(axis=0), np.repeat(spreads, sizes), np.repeat(shares, sizes))

    def standardise(self, values: np.ndarray) -> np.ndarray:
        return (values - self.centre) / self.spread


@dataclasses.dataclass(frozen=True)
class Predictors:
    """All of `NAMES`, for one model.

    Attributes:
        model: The user's.
        fitted: PCF's generator, which also reads the rows.
        scale: That of the model's numbers.
        shares: If the attribute may not be used, the groups' shares. The model is then averaged
            over the groups with every other cell as it is, and stands in for PCF too.
        networks: None until they are trained.
    """

    model: Outputs
    fitted: Fitted
    scale: Scale
    shares: np.ndarray | None = None
    networks: Networks | None = None

    def trained(
        self, seed: int, real: Table, row: np.ndarray, moved: Table, targets: np.ndarray
    ) -> Self:
        """With networks. `moved` has counterfactuals of the `real` rows at the places `row`."""
        own, other = (self._inputs(table, self._model(table)) for table in (real, moved))
        chances = self.fitted.weights(real.rows)
        member = np.eye(self.fitted.num_groups)[real.rows.a]
        balance = member / np.maximum(chances, member.mean(axis=0) / 10) - 1
        balance *= self.fitted.source == "groups"  # otherwise the groups may rightly differ
        lesson = Lesson(own[row], other, self.scale.standardise(targets)[row], balance[row])
        parts = self.fitted.schema.parts
        fixed = [not part.affected for part in parts for _ in range(part.column.size)]
        fixed += [False] * (own.shape[1] - len(fixed))
        return dataclasses.replace(self, networks=Networks.fit(seed, lesson, np.array(fixed)))

    def __call__(self, table: Table, needed: np.ndarray | None = None) -> np.ndarray:
        """Of shape (predictors, rows, numbers). Those that are not `needed` may be wrong."""
        needed = np.ones(len(NAMES), bool) if needed is None else needed
        found = np.tile(self.scale.centre, (len(NAMES), len(table.frame), 1))
        if needed[MODEL] or needed[PCF + 1 : -1].any() or self.shares is not None:
            found[: PCF + 1] = self._model(table)
        if needed[PCF] and self.shares is None:
            found[PCF] = worlds.average(self.fitted, table, self.model)
        if needed[PCF + 1 : -1].any() and self.networks:
            standard = self.networks(self._inputs(table, found[MODEL]), len(self.scale.centre))
            found[PCF + 1 : -1] = self._valid(self.scale.centre + self.scale.spread * standard)
        return found

    def _model(self, table: Table) -> np.ndarray:
        if self.shares is None:
            return self.model(table.frame)
        found, groups = [], np.arange(len(self.shares))
        for batch in table.batches(len(groups)):
            copies = table.take(batch.repeat(len(groups)))
            to = np.tile(groups, len(batch))
            values = self.model(copies.relabelled(self.fitted, to, centred=True).frame)
            found.append(self.shares @ values.reshape(len(batch), len(groups), -1))
        return np.concatenate(found)

    def _inputs(self, table: Table, values: np.ndarray) -> np.ndarray:
        groups = self.fitted.schema.groups
        numbers = (
            groups.scaled_numbers(by_name(self.fitted.schema.block.rest(table.frame)))
            if groups.bands
            else []
        )
        attribute = np.column_stack([np.eye(self.fitted.num_groups)[table.rows.a], *numbers])
        cells = self.fitted.blind_coordinates(table.rows)
        seen = cells, attribute * (self.shares is None), self.scale.standardise(values)
        return np.hstack(seen).clip(-_FAR, _FAR)

    def _valid(self, values: np.ndarray) -> np.ndarray:
        """Probabilities lie between 0 and 1, and those of classes sum to 1."""
        values = np.where(self.scale.is_share, values.clip(1e-6, 1), values)
        each = zip(self.model.parts, self.model.split(values), strict=True)
        return np.concatenate(
            [x if p.is_number else x / x.sum(-1, keepdims=True) for p, x in each], -1
        )
