"""Other generators of the same table, which show how much a result owes to the choice of one."""

from collections.abc import Iterator

from sklearn.pipeline import Pipeline

from cfjax.fairness.models import UserModel
from cfjax.generators.tabular.choice import Plan, Planner
from cfjax.generators.tabular.estimator import CounterfactualGenerator
from cfjax.generators.tabular.fitted import Fitted
from cfjax.tables.schema import Rows

_TRANSPORTS = ("shift", "quantile", "gaussian", "transport")


def plans(fitted: Fitted, rows: Rows, seed: int) -> Iterator[Plan]:
    """Plans that rest on different assumptions, the most usual first."""
    if not fitted.stages:
        return
    planner = Planner(seed, fitted.schema.layout, fitted.training_rows(rows, seed), rows.a)
    order = list(getattr(fitted.generators[0], "order", None) or planner.best_order())
    if planner.names:
        yield planner.named("transport")
    if len(planner.names) > 1:
        yield planner.named("ild_linear")
    if len(order) > 1:
        yield planner.ordered(order[::-1], "")._replace(method="triangular, order reversed")
    else:
        yield planner.named("triangular" if planner.names else "cvae")


def family(method: str, fitted: Fitted) -> str:
    """Generators of one family can give the very same cells, so none can grade another."""
    if len(fitted.stages) > 1:
        return "staged"  # they share the flow that gives the discrete columns
    return "transport" if method in _TRANSPORTS else method


def inside(model: UserModel) -> list[CounterfactualGenerator]:
    """The generators that a model was made fair with, as far as they can be seen."""
    model = getattr(model, "__self__", model)  # such as `fair.predict`
    model = model[-1] if isinstance(model, Pipeline) else model
    if isinstance(generator := getattr(model, "generator_", None), CounterfactualGenerator):
        return [generator, *inside(getattr(model, "model", None))]
    wrapped = getattr(model, "best_estimator_", None)
    return [] if wrapped is None else inside(wrapped)
