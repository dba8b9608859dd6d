"""Decides which columns a generator moves, and which follow from those by the table's own rules."""

import dataclasses
import functools
import graphlib
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pandas as pd

from cfjax.tables import association, codes, relations, rules, scales
from cfjax.tables.encoding import Encoding
from cfjax.tables.fields import Field
from cfjax.tables.rules import Columns, Constraint, Derivation, Lookup, OneHot, Range, Sum, Support

_BITS = (0, 1)
_STRATA = 12
_FEW_LEVELS, _AMPLE_ROWS = 20, 50  # more levels, with fewer rows each, are pooled


def plan(
    fields: Sequence[Field],
    columns: Columns,
    a: np.ndarray,
    order: Sequence[str] = (),
    nodes: Collection[str] = (),
) -> tuple[Encoding, set[str]]:
    """The encoding of these rows, and the columns that follow from unaffected ones alone.

    Args:
        fields: The modelled columns.
        columns: Their numbers.
        a: Each row's group.
        order: Causes first, as far as that is known. A cause is never derived from its effect.
        nodes: The variables of a graph, which stay parts even if a rule then overwrites them.
    """
    planner = _Planner(fields, columns, a, order, nodes)
    planner.find_missing()
    planner.find_one_hot_sets()
    planner.find_sums()
    planner.find_functions()
    planner.find_orders()
    planner.find_codes()
    return planner.finish()


def _tuples(array: np.ndarray) -> tuple:
    """An array as a frozen record can hold it."""
    return tuple(map(tuple, array.tolist())) if array.ndim == 2 else tuple(array.tolist())


class _Planner:
    """Gathers rules. A column is derived once at most, and never from what follows from it."""

    def __init__(
        self,
        fields: Sequence[Field],
        columns: Columns,
        a: np.ndarray,
        order: Sequence[str],
        nodes: Collection[str],
    ) -> None:
        self.fields, self.a = {field.name: field for field in fields}, a
        self.columns = {name: np.ascontiguousarray(x) for name, x in columns.items()}
        self.places, self.nodes = {name: place for place, name in enumerate(order)}, nodes
        self.derived: dict[str, Derivation] = {}
        self.constraints: list[Constraint] = []
        self.missing: dict[str, str] = {}
        self.codes = {
            field.name
            for field in fields
            if field.scale is None and field.name not in nodes
            if field.has_many_levels or len(field.labels) > max(_FEW_LEVELS, len(a) / _AMPLE_ROWS)
        }
        self.known: dict[str, list[Lookup]] = {}  # what each code determines
        self._ancestors = functools.partial(rules.ancestors, self.derived)
        # These stay as they are unless they are derived, and a generator does not see them.
        self.idle = {field.name for field in fields if len(field.labels) == 1}

    def find_missing(self) -> None:
        """A flag for each column's missing cells, which moves if the groups differ in it."""
        for field in list(self.fields.values()):
            if (gaps := np.isnan(self.columns[field.name])).any() and not gaps.all():
                flag = self._add_levels(f"missing({field.name})", 2, field.affected, 1.0 * gaps)
                self.missing[field.name] = flag
                if not association.differs(association.counts(1.0 * gaps, self.a)):
                    self.idle.add(flag)

    def find_one_hot_sets(self) -> None:
        flags = [
            name
            for name, field in self.fields.items()
            if field.labels == _BITS and field.affected
            if name not in (*self.missing, *self.missing.values())
        ]
        for names, is_full in relations.one_hot_sets(flags, self.columns):
            rule = OneHot(self._fresh(f"one of({names[0]}, …)"), tuple(names), is_full)
            if any(name in self.nodes for name in names):
                self.constraints.append(rule)
            else:
                numbers = rule.split(self.columns, np.empty(0))[rule.name]
                self._add_levels(rule.name, len(names) + (not is_full), True, numbers)
                self._derive(rule)

    def find_sums(self) -> None:
        fields = [
            field
            for field in self.fields.values()
            if (not field.labels or len(field.labels) == 2)
            and field.name not in self.missing.values()
        ]
        for weights, offset in relations.sums(fields, self.columns):
            blanks = self._blanks(weights, offset)
            for name in self._totals_first(weights):
                terms = tuple(term for term in weights if term != name)
                needed = [blanks.get(term, term) for term in terms]
                if self.fields[name].labels or name in blanks or name in self._ancestors(terms):
                    continue
                if self._can_derive(name, needed):
                    slopes = tuple(-weights[term] / weights[name] for term in terms)
                    rule = Sum(name, terms, slopes, -offset / weights[name], self._unit(name))
                    self._derive(dataclasses.replace(rule, blanks=tuple(blanks.items())))
                    break

    def find_functions(self) -> None:
        def precedence(field: Field) -> tuple:
            """Of two columns that determine each other, the earlier here is the source."""
            return (
                field.affected,
                field.name in self.missing.values(),
                field.name in self.idle,
                self.places.get(field.name, -1),
                field.name not in self.derived,
                field.scale is None,
                -pd.Series(self.columns[field.name]).nunique(),
            )

        fields = sorted((f for f in self.fields.values() if len(f.labels) != 1), key=precedence)
        for source in fields:
            if source.scale is None and association.is_nested(self._counts(source)):
                continue  # it may stand for a person, whose every trait is a function of it
            rest = [
                f for f in fields if f.name not in self.derived and (f.affected or source.affected)
            ]
            for rule in relations.functions(source, rest, self.columns):
                field = self.fields[rule.name]
                if source.name in self.codes and (
                    not field.affected or self._can_derive(rule.name, rule.inputs)
                ):
                    self.known.setdefault(source.name, []).append(rule)
                if self._can_derive(rule.name, rule.inputs):
                    self._derive(rule)
                elif source.affected and not field.affected and source.name not in self.codes:
                    self.constraints.append(rule)

    def find_orders(self) -> None:
        """Where one of two ordered columns tracks the other, the gap between them is the part."""
        copies = [r.name for r in self.derived.values() if isinstance(r, Sum) and r.is_copy]
        fields = [f for f in self.fields.values() if not f.labels and f.name not in copies]
        found = list(relations.orders(fields, self.columns))
        self.constraints += found
        gaps = {rule: self.columns[rule.names[1]] - self.columns[rule.names[0]] for rule in found}
        for rule in sorted(found, key=lambda rule: np.nanstd(gaps[rule])) if not self.nodes else ():
            (low, high), gap = rule.names, np.round(gaps[rule], 9)
            for name, other, sign in ((high, low, 1.0), (low, high, -1.0)):
                close = np.nanstd(gap) < 0.5 * np.nanstd(self.columns[name])
                if close and np.nanstd(gap) > 0 and self._can_derive(name, [other], share=0.9):
                    known = ~np.isnan(gap)
                    times = self.fields[name].form != "number"
                    scale = scales.choose(scales.usual(gap[known], self.a[known]), times=times)
                    part = Field(self._fresh(f"({high} − {low})"), "number", (), scale, True)
                    self._add(part, gap)
                    self._derive(
                        Sum(name, (other, part.name), (1.0, sign), 0.0, self._unit(name), True)
                    )
                    break

    def find_codes(self) -> None:
        for name in sorted(self.codes - self.derived.keys()):
            field, known = self.fields[name], self.known.get(name, [])
            counts, levels = self._counts(field), np.arange(len(field.labels), dtype=float)
            prior, mixes = codes.classes(counts)
            moving = [rule for rule in known if self.fields[rule.name].affected]
            fixed = np.column_stack([0 * levels, *(r(levels) for r in known if r not in moving)])
            strata = self._strata(moving, levels, counts)
            class_name, stratum_name = (
                self._add_levels(f"{word}({name})", size, field.affected) if size > 1 else ""
                for word, size in (("class", len(prior)), ("stratum", strata.max() + 1))
            )
            fences = np.unique(fixed, axis=0, return_inverse=True)[1]
            tables = map(_tuples, (counts, prior, mixes, strata, fences))
            self._derive(codes.Code(name, field.affected, class_name, stratum_name, *tables))

    def finish(self) -> tuple[Encoding, set[str]]:
        sources = {name: rule.inputs for name, rule in self.derived.items()}
        ordered = graphlib.TopologicalSorter(sources).static_order()
        derivations = {id(rule): rule for rule in map(self.derived.get, ordered) if rule}

        def moves(names: Iterable[str]) -> bool:
            """Whether the attribute may change any of these."""
            return any(
                self.fields[name].affected and name not in self.idle
                for name in self._ancestors(names)
                if name not in self.derived or isinstance(self.derived[name], codes.Code)
            )

        held = {name for name in self.derived if not moves([name, self.missing.get(name, name)])}
        parts = tuple(
            dataclasses.replace(field, affected=field.affected and name not in held)
            for name, field in self.fields.items()
            if name in self.nodes or not (name in self.derived or name in self.idle)
        )
        levelled = [
            field
            for name, field in self.fields.items()
            if len(field.labels) > 1 and name not in self.codes and name in self.columns
            if name not in self.derived or name in self.missing.values()
        ]
        constraints = [*self.constraints, *relations.exclusions(levelled, self.columns)]
        for name, rule in self.derived.items():
            if isinstance(rule, Sum):
                x = self.columns[name]
                constraints.append(Range((name,), float(np.nanmin(x)), float(np.nanmax(x))))
        binding = tuple(rule for rule in constraints if moves(rule.names))
        supports = tuple(filter(None, map(self._support, parts)))
        return Encoding(parts, self.missing, (*derivations.values(),), binding, supports), held

    def _blanks(self, weights: dict[str, float], offset: float) -> dict[str, str]:
        """The terms of a sum that count as 0 where they are missing, and their flags."""
        terms = np.column_stack([weight * self.columns[name] for name, weight in weights.items()])
        gaps, errors = np.isnan(terms), abs(np.nansum(terms, axis=1) + offset)
        slack = 1.5 * errors[~gaps.any(axis=1)].max() + 1e-9 * np.nanmax(abs(terms))
        alone = gaps & (gaps.sum(axis=1) == 1)[:, None]
        return {
            name: self.missing[name]
            for name, rows in zip(weights, alone.T, strict=True)
            if rows.sum() >= 3 and errors[rows].max() <= slack
        }

    def _totals_first(self, weights: dict[str, float]) -> list[str]:
        """A sum's columns, in the order in which they should be tried as the derived one."""
        signs = np.sign([*weights.values()])

        def merit(name: str) -> tuple:
            x, weight = self.columns[name], weights[name]
            # The total has a sign of its own. If it is derived, its terms keep to their ranges.
            alone = -np.sum(signs == np.sign(weight))
            sparse = round(np.isnan(x).mean(), 1)
            return self.places.get(name, -1), sparse, alone, np.nanstd(weight * x), name

        return sorted(weights, key=merit, reverse=True)

    def _strata(self, known: list[Lookup], levels: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """What is known of a code's levels and goes most with the group, in a few strata."""
        options = [
            rule(levels) if field.scale is None else association.bins(rule(levels), _STRATA)
            for rule in known
            if (field := self.fields[rule.name]).name not in self.codes
        ]
        best = max(
            options or [0 * levels],
            key=lambda x: association.strength(pd.DataFrame(counts).groupby(x).sum().to_numpy()),
        )
        return np.unique(best, return_inverse=True)[1]

    def _support(self, part: Field) -> Support | None:
        if not (part.affected and part.column.discrete and part.name in self.columns):
            return None
        counts = self._counts(part)
        if not association.absent(counts).any():
            return None
        values = np.asarray(part.values, float)
        return Support(part.name, _tuples(values), _tuples(counts), part.scale is not None)

    def _counts(self, field: Field) -> np.ndarray:
        x, values = self.columns[field.name], np.asarray(field.values)
        places = np.where(np.isnan(x), np.nan, np.searchsorted(values, field.snap(x)))
        return association.counts(places, self.a, len(values))

    def _can_derive(self, name: str, inputs: Sequence[str], share: float = 0.5) -> bool:
        """The inputs must be present in this `share` of the column's rows."""
        if (
            name in self.derived
            or not self.fields[name].affected
            or name in self._ancestors(inputs)
        ):
            return False
        if any(self.places.get(other, -1) > self.places.get(name, np.inf) for other in inputs):
            return False
        covered = ~np.isnan(sum(self.columns[other] for other in inputs))
        return bool(covered[~np.isnan(self.columns[name])].mean() >= share)

    def _derive(self, rule: Derivation) -> None:
        self.derived |= dict.fromkeys(rule.outputs, rule)

    def _unit(self, name: str) -> float:
        x = self.columns[name]
        return scales.smooth(x[~np.isnan(x)], times=self.fields[name].form != "number").unit

    def _add(self, field: Field, numbers: np.ndarray | None) -> None:
        self.fields[field.name] = field
        if numbers is not None:
            self.columns[field.name] = numbers

    def _add_levels(
        self, name: str, size: int, affected: bool, numbers: np.ndarray | None = None
    ) -> str:
        self._add(
            Field(name := self._fresh(name), "label", tuple(range(size)), None, affected), numbers
        )
        return name

    def _fresh(self, name: str) -> str:
        return self._fresh(f"{name}′") if name in self.fields else name
