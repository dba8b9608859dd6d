"""The static description of a row: which coordinates belong to which column."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np

from cfjax._checks import check_choice

Kind = Literal["continuous", "binary", "categorical"]


@dataclasses.dataclass(frozen=True)
class Column:
    """One column of a table.

    Attributes:
        name: The column's name.
        kind: A continuous column is one number, a binary one is 0 or 1, and a categorical one
            is one-hot over its `levels`.
        levels: The labels of a categorical column.
        affected: False asserts that the sensitive attribute is no cause of this column.
        edges: Cuts a continuous column into steps, such as counts or grades. Only the step is
            observed, and a row lies at a uniform random place within it.

    Examples:
        >>> from cfjax.tables import Column
        >>> job = Column("job", "categorical", levels=["clerk", "sales", "engineer"])
        >>> job.size, job.discrete
        (3, True)
    """

    name: str
    kind: Kind = "continuous"
    _: dataclasses.KW_ONLY
    levels: Sequence[str] = ()
    affected: bool = True
    edges: Sequence[float] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "levels", tuple(self.levels))  # hashable, for jit
        object.__setattr__(self, "edges", tuple(map(float, self.edges)))
        check_choice(f"the kind of column {self.name!r}", self.kind, get_args(Kind))
        if (self.kind == "categorical") != bool(self.levels):
            raise ValueError(f"column {self.name!r} must have levels if and only if categorical")
        rising = len(self.edges) > 2 and np.all(np.diff(self.edges) > 0)
        if self.edges and not (self.kind == "continuous" and rising):
            raise ValueError(
                f"column {self.name!r} must be continuous, with 3 or more rising edges"
            )

    @property
    def size(self) -> int:
        """The number of coordinates that the column takes."""
        return len(self.levels) or 1

    @property
    def discrete(self) -> bool:
        """Whether the column has levels or steps."""
        return self.kind != "continuous" or bool(self.edges)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The columns of a row, in order. The sensitive attribute is not among them.

    Attributes:
        columns: At least one must be affected.

    Examples:
        >>> from cfjax.tables import Column, Layout
        >>> job = Column("job", "categorical", levels=["clerk", "sales", "engineer"])
        >>> layout = Layout([Column("age", affected=False), job])
        >>> layout.size, layout.affected.tolist()
        (4, [False, True, True, True])
    """

    columns: Sequence[Column]

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", tuple(self.columns))
        if not any(column.affected for column in self.columns):
            raise ValueError("a layout needs at least one affected column")

    @classmethod
    def continuous(cls, size: int) -> "Layout":
        """A layout of `size` continuous columns, all affected."""
        return cls([Column(f"x{i}") for i in range(size)])

    @property
    def size(self) -> int:
        """The length of a row."""
        return sum(column.size for column in self.columns)

    @property
    def slices(self) -> list[slice]:
        """The coordinates of each column."""
        edges = itertools.accumulate((column.size for column in self.columns), initial=0)
        return [slice(start, stop) for start, stop in itertools.pairwise(edges)]

    @property
    def affected(self) -> np.ndarray:
        """A mask of the coordinates that the attribute may change."""
        return np.array([column.affected for column in self.columns for _ in range(column.size)])

    @property
    def moves_continuously(self) -> bool:
        """Whether every affected column is continuous."""
        return all(column.kind == "continuous" for column in self.columns if column.affected)

    def mask(self, kind: Kind) -> np.ndarray:
        """A mask of the coordinates of all columns of one kind."""
        return np.array([c.kind == kind for c in self.columns for _ in range(c.size)])
