"""Sums variables out of a product of factors, in log space."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cfjax._arrays import Array, module_of

Neighbours = dict[int, set[int]]
_CHEAP = 2**16  # cells; a second order would take longer to find than the first to follow


class Factor(NamedTuple):
    """Logs, with an axis for each variable in rising order, and a last one for the queries."""

    variables: tuple[int, ...]
    logs: Array


class Order(NamedTuple):
    """The cells of all its products and of the largest, for one query; and the variables."""

    total: int
    largest: int
    variables: list[int]


def order(scopes: Iterable[Iterable[int]], sizes: Mapping[int, int], kept: int) -> Order:
    """The cheapest of some greedy orders: by the next product, or by the links that it adds."""
    graph: Neighbours = defaultdict(set)
    for scope in map(set, scopes):
        for x in scope:
            graph[x] |= scope - {x}

    def weight(graph: Neighbours, x: int) -> int:
        return sizes[x] * math.prod(sizes[y] for y in graph[x])

    def new_links(graph: Neighbours, x: int) -> list[tuple[int, int]]:
        return [(a, b) for a, b in itertools.combinations(graph[x], 2) if b not in graph[a]]

    scores: list[Callable[[Neighbours, int], tuple]] = [
        lambda g, x: (weight(g, x),),
        lambda g, x: (sum(sizes[a] * sizes[b] for a, b in new_links(g, x)), weight(g, x)),
        lambda g, x: (len(new_links(g, x)), weight(g, x)),
    ]
    found = []
    for score in scores:
        steps = list(_greedy({x: set(y) for x, y in graph.items()}, score, kept))
        cells = [sizes[x] * math.prod(sizes[y] for y in linked) for x, linked in steps]
        found.append(Order(sum(cells), max(cells, default=1), [x for x, _ in steps]))
        if not _CHEAP + 64 * len(steps) < found[-1].total < 2**100:
            break
    return min(found)


def _greedy(
    graph: Neighbours, score: Callable[[Neighbours, int], tuple], kept: int
) -> Iterable[tuple[int, set[int]]]:
    scores = {x: score(graph, x) for x in graph if x != kept}
    heapq.heapify(heap := [(value, x) for x, value in scores.items()])
    while heap:
        value, x = heapq.heappop(heap)
        if scores.get(x) == value:
            del scores[x]
            yield x, (linked := graph.pop(x))
            for y in linked:
                graph[y] = (graph[y] | linked) - {x, y}
            near = linked.union(*(graph[y] for y in linked)) if len(value) > 1 else linked
            for y in near - {kept}:
                if (value := score(graph, y)) != scores[y]:
                    scores[y] = value
                    heapq.heappush(heap, (value, y))


def contract(factors: Iterable[Factor], variables: Sequence[int]) -> Array:
    """Sums those out in turn. Gives an axis for the variable that is left, and one for queries."""
    places = {x: place for place, x in enumerate(variables)}
    buckets: list[list[Factor]] = [[] for _ in range(len(variables) + 1)]

    def put(factor: Factor) -> None:
        first = min((places[x] for x in factor.variables if x in places), default=len(variables))
        buckets[first].append(factor)

    for factor in factors:
        put(factor)
    for x, bucket in zip(variables, buckets, strict=False):
        scope = sorted({y for factor in bucket for y in factor.variables} - {x})
        own = module_of(logs := _product(bucket, [x, *scope]))
        shift = own.maximum(logs.max(axis=0), -1e30)
        put(Factor(tuple(scope), own.log(own.exp(logs - shift).sum(axis=0)) + shift))
        bucket.clear()
    logs = _product(buckets[-1], sorted({x for factor in buckets[-1] for x in factor.variables}))
    return logs.reshape(-1, logs.shape[-1])


def _product(factors: Sequence[Factor], scope: Sequence[int]) -> Array:
    total, places = np.zeros([1] * (len(scope) + 1)), {x: i for i, x in enumerate(scope)}
    for variables, logs in sorted(factors, key=lambda factor: factor.logs.size):
        axes, shape = [places[x] for x in variables] + [len(scope)], [1] * (len(scope) + 1)
        for axis, size in zip(axes, logs.shape, strict=True):
            shape[axis] = size
        total = total + logs.transpose(np.argsort(axes)).reshape(shape)
    return total
