"""What whole rows would have been, by a proxy's own inverses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from cfjax import _compilation, _internals
from cfjax._chunks import in_chunks
from cfjax._devices import full_precision
from cfjax.inference.abduction import Abduction, Columns, Replayed, predict
from cfjax.nn import causal
from cfjax.proxies import diagnostics
from cfjax.proxies.design import Design
from cfjax.proxies.mechanisms import Mechanisms
from cfjax.proxies.model import Proxy
from cfjax.scm.structure import Structure, Values


class Inversion(Abduction):
    """For rows that have every variable of a proxy. Their cells are its fields' numbers."""

    model: Proxy

    def labels(self, name: str) -> tuple:
        return self.model._design[name].field.labels

    @property
    def noise_size(self) -> int:
        return sum(variable.column.size + 1 for variable in self.model._design.variables)

    @property
    def hides_noise(self) -> bool:
        return any(self.model._design[name].numbers is not None for name in self.moving)

    @full_precision()
    def _run(self, rows: Columns, forced: Columns, uniform: np.ndarray) -> Replayed:
        design, fitted = self.model._design, jax.device_put(self.model._mechanisms)
        states = [{n: design[n].standardise(x) for n, x in v.items()} for v in (rows, forced)]
        # Longer chunks are faster, but a hidden cause takes hundreds of points for each row.
        size = 1024 if design.latents else 4096
        run = functools.partial(_replay, design, self.model.structure, fitted)
        moved, stays, noise = in_chunks(run, *states, uniform, size=size)
        return {name: design[name].restore(x) for name, x in moved.items()}, stays, noise


@functools.partial(_compilation.jit, static=1, options=_internals.SMALL_SUMS)
@functools.partial(jax.vmap, in_axes=(None, None, None, 0, 0, 0))
def _replay(
    design: Design,
    owner: Structure,
    fitted: Mechanisms,
    states: Values,
    forced: Values,
    uniform: jax.Array,
) -> tuple[Values, Values, jax.Array]:
    graph, cuts = design.graph, np.cumsum([v.column.size + 1 for v in design.variables])[:-1]
    own = dict(zip(graph.variables, jnp.split(uniform, cuts), strict=True))
    x = {name: design[name].encode(states[name], own[name][0]) for name in states}
    moving, latents = graph.descendants(forced), jnp.zeros(len(design.latents))
    for district in graph.districts:
        if len(district) > 1 and set(district) & set(moving):
            points, found = diagnostics.posterior(design, fitted, district, states, x)
            shares = jnp.cumsum(jax.nn.softmax(sum(terms for terms, _ in found.values())))
            place = jnp.sum(shares[:-1] < own[district[0]][-1])
            latents = latents.at[design.hidden(district)].set(jnp.asarray(points)[place])

    def equation(name: str, *worlds: Values) -> tuple[jax.Array, jax.Array]:
        variable, (network, curves), hidden = design[name], fitted[name], design.hidden([name])
        before, after = (network(design.inputs(name, v, latents[hidden])) for v in worlds)
        noise.append(causal.abduct(variable.layout, curves, before, x[name], own[name][:-1]))
        new = causal.generate(variable.column, curves, after, noise[-1])
        return variable.snap(states[name]), variable.decode(new)

    noise, inputs = [latents], {name: graph.parents(name) for name in moving}
    return *predict(inputs, equation, states, forced), jnp.concatenate(noise)
