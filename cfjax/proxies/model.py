"""An SCM that was fitted to data."""

import functools
from collections.abc import Mapping, Sequence

import jax
import numpy as np
import pandas as pd

from cfjax.inference.fitted import Grounds
from cfjax.inference.statistics import reasons
from cfjax.proxies import caveats, equations
from cfjax.proxies.fitting.findings import Fit
from cfjax.proxies.identification import compared
from cfjax.scm import SCM
from cfjax.scm.binding import Bound
from cfjax.scm.cpt import CPT
from cfjax.scm.equations import Definition
from cfjax.scm.structure import Laws

_FEW_LEVELS = 24
Equations = Mapping[str, Definition | CPT]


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

    def __init__(self, fit: Fit) -> None:
        """Proxies come from `fit_scm` and `load`, and are not built directly."""
        noise, functions, params = equations.build(fit.design, fit.mechanisms)
        super().__init__(noise, functions, fit.design.domains, params)
        self._design, self._findings, self._origin = fit.design, fit.findings, (fit, self.params)
        self._simpler: SCM | None = None  # with the stand-ins, to which the errors apply
        if fit.stand_ins:
            self._simpler = Proxy(Fit(fit.design, fit.mechanisms | fit.stand_ins, fit.findings))
        self.method, self.doubts = fit.design.method, fit.findings.doubts

    @property
    def _fit(self) -> Fit:
        """Its mechanisms have inverses and likelihoods. `params` were derived from them."""
        fit, params = self._origin
        same = functools.partial(np.allclose, rtol=1e-6)  # a device rounds them to float32
        if not jax.tree.all(jax.tree.map(same, params, self.params)):
            raise ValueError(
                "this proxy's params were changed after its fit, so it only takes queries and "
                "`sample`. Use the proxy that fit_scm gave"
            )
        return fit

    def _check(self) -> None:
        """These equations are right by construction, and slow to compile."""

    def _has_few_levels(self, queries: Sequence[Bound]) -> bool:
        used = {x.program.nodes[at].detail for x in queries for at in x.program.find("equation")}
        grids = (self._design[name] for name in used if self._design[name].field.scale)
        return all(x.numbers is None or len(x.numbers) <= _FEW_LEVELS for x in grids)

    def _grounds(self, queries: Sequence[Bound], known: frozenset[str] = frozenset()) -> Grounds:
        fit, params = self._origin
        names = dict(zip(fit.design.graph.variables, params, strict=True))
        laws = {x: fit.law_errors[x] for x in compared(queries) if x in (fit.law_errors or ())}  # type: ignore[index]
        errors = fit.errors and {names[name]: own for name, own in {**fit.errors, **laws}.items()}
        return Grounds(
            *caveats.judge(fit, queries, known), fit.findings.rows, errors, self._simpler or self
        )

    def replace(self, equations: Equations | None = None, noise: Laws | None = None) -> SCM:
        """As `SCM.replace`. The new model's answers keep the fit's error and its caveats."""
        return _Changed.of(self, self, self._simpler, frozenset(), equations, noise)

    def __reduce__(self) -> tuple:
        return type(self), (self._fit,)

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
    """A proxy in which the `known` variables have other mechanisms."""

    proxy: Proxy
    simpler: SCM | None
    known: frozenset[str]

    @classmethod
    def of(
        cls,
        old: SCM,
        proxy: Proxy,
        simpler: SCM | None,
        known: frozenset[str],
        equations: Equations | None,
        noise: Laws | None,
    ) -> "_Changed":
        model = SCM.replace(old, equations, noise)
        changed = cls(*model._parts(), model.params)
        changed.proxy, changed.known = proxy, known.union(equations or ())
        changed.simpler = simpler and SCM.replace(simpler, equations, noise)
        return changed

    def replace(self, equations: Equations | None = None, noise: Laws | None = None) -> SCM:
        return self.of(self, self.proxy, self.simpler, self.known, equations, noise)

    def _has_few_levels(self, queries: Sequence[Bound]) -> bool:
        return self.proxy._has_few_levels(queries)

    def _grounds(self, queries: Sequence[Bound]) -> Grounds:
        grounds = self.proxy._grounds(queries, self.known)._replace(model=self.simpler or self)
        if all(
            self.known.isdisjoint(pair) or self.known >= {*pair} for pair in self.graph.confounded
        ):
            return grounds
        note = "the data do not identify a mechanism that shares noise with a fitted one"
        codes = [np.array(reasons.UNIDENTIFIED)] * len(queries)
        return grounds._replace(caveats=(note, *grounds.caveats), reasons=codes)
