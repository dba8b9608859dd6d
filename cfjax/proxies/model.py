"""An SCM that was fitted to data."""

import functools
from collections.abc import Mapping, Sequence

import jax
import numpy as np
import pandas as pd

from cfjax.proxies import caveats, equations
from cfjax.proxies.design import Design
from cfjax.proxies.mechanisms import Mechanisms
from cfjax.proxies.training import Findings
from cfjax.scm import SCM
from cfjax.scm.binding import Bound
from cfjax.scm.cpt import CPT
from cfjax.scm.equations import Definition
from cfjax.scm.structure import Laws


class Proxy(SCM):
    """What `fit_scm` gives: an `SCM` that knows what it rests on.

    Its weights are its `params`, so proxies with the same columns, scales, graph and kinds of
    mechanism share their compiled code.

    Attributes:
        method: "flow", "ncm" or "adversarial".
        doubts: Where the data contradict the graph, or a mechanism fits poorly.

    Examples:
        >>> import jax, pandas as pd, cfjax
        >>> frame = pd.DataFrame({"x": [0, 1] * 100, "y": [0, 1, 0, 1, 0, 1, 1, 0] * 25})
        >>> proxy = cfjax.fit_scm(jax.random.key(0), frame, {"y": ["x"]})
        >>> proxy.doubts, list(proxy.held_out)
        ((), ['log_likelihood', 'stderr', 'calibration', 'mechanism'])
    """

    def __init__(self, design: Design, mechanisms: Mechanisms, findings: Findings) -> None:
        """Proxies come from `fit_scm` and `load`, and are not built directly."""
        noise, functions, params = equations.build(design, mechanisms)
        super().__init__(noise, functions, design.domains, params)
        self._design, self._findings, self._fit = design, findings, (mechanisms, self.params)
        self.method, self.doubts = design.method, findings.doubts

    @property
    def _mechanisms(self) -> Mechanisms:
        """The networks, which have inverses and likelihoods. `params` were derived from them."""
        mechanisms, params = self._fit
        same = functools.partial(np.allclose, rtol=1e-6)  # a device rounds them to float32
        if not jax.tree.all(jax.tree.map(same, params, self.params)):
            raise ValueError(
                "this proxy's params were changed after its fit, so it only takes queries and "
                "`sample`. Use the proxy that fit_scm gave"
            )
        return mechanisms

    def _check(self) -> None:
        """These equations are right by construction, and slow to compile."""

    def _caveats(self, queries: Sequence[Bound], chances: np.ndarray) -> tuple[str, ...]:
        return caveats.of(self._design, self._findings, queries, chances)

    def replace(
        self, equations: Mapping[str, Definition | CPT] | None = None, noise: Laws | None = None
    ) -> SCM:
        """As `SCM.replace`. The new model's answers keep the fit's caveats."""
        notes = caveats.common(self._design, self._findings, [])
        return _Changed.of(super().replace(equations, noise), notes)

    def __reduce__(self) -> tuple:
        return type(self), (self._design, self._mechanisms, self._findings)

    @property
    def held_out(self) -> pd.DataFrame:
        """For each variable, how a short trial fit predicts the rows that it did not see.

        `log_likelihood` is the mean over rows, in nats and the data's units, and `stderr` is its
        standard error. `calibration` is the largest gap between a predicted and an observed share
        of the rows: below a quantile, or with a label. `mechanism` is "plain" or "flexible".
        """
        findings, columns = self._findings, ["log_likelihood", "stderr", "calibration"]
        table = pd.DataFrame.from_dict(findings.held_out, "index", columns=columns)
        table["mechanism"] = np.where(table.index.isin(findings.flexible), "flexible", "plain")
        return table.rename_axis("variable")


class _Changed(SCM):
    """A proxy with some other mechanisms."""

    notes: tuple[str, ...]

    @classmethod
    def of(cls, model: SCM, notes: tuple[str, ...]) -> "_Changed":
        changed = cls(*model._parts(), model.params)
        changed.notes = notes
        return changed

    def replace(
        self, equations: Mapping[str, Definition | CPT] | None = None, noise: Laws | None = None
    ) -> SCM:
        return self.of(super().replace(equations, noise), self.notes)

    def _caveats(self, queries: Sequence[Bound], chances: np.ndarray) -> tuple[str, ...]:
        return ("nothing checks that the data identify a query with new mechanisms", *self.notes)
