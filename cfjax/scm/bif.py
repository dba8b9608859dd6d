"""Reads a Bayesian network in the Bayesian Interchange Format (BIF)."""

import gzip
import itertools
import math
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from cfjax.scm.cpt import CPT, Coupling
from cfjax.scm.domains import Domain, truths
from cfjax.scm.model import SCM

# What counts is in the group. Commas and bars only separate, and dialects leave them out.
_TOKEN = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | \bproperty\s(?:"[^"\n]*"|[^;{}"])*;
    | ("[^"\n]*" | [{}()\[\];"] | (?:[^\s{}()\[\];,|"/]+|/(?![/*]))+ | /\*)""",
    re.DOTALL | re.VERBOSE | re.IGNORECASE,
)
_MARKS = {*'{}()[];"', "/*"}
_MOST_NUMBERS = 10**8


def from_bif(path: str | os.PathLike[str], coupling: Coupling = "gumbel") -> SCM:
    """The network in a BIF file, as an SCM with the file's names and labels.

    Labels that are all numbers stand for those numbers. Yes and no, true and false, and present and
    absent stand for 1 and 0. Others have the codes 0, 1, … in the file's order.

    Args:
        path: The file, in UTF-8. If its name ends in `.gz`, it is compressed.
        coupling: What links a unit's worlds, as in `CPT`. Answers that rest on it say so.

    Returns:
        The structural causal model. Its arrows are taken as causal.

    Raises:
        ValueError: If the file is not a whole and valid network.

    Examples:
        >>> import pathlib, tempfile, cfjax
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = (path := pathlib.Path(folder, "coin.bif")).write_text(
        ...         "variable coin { type discrete [ 2 ] { heads, tails }; }"
        ...         "probability ( coin ) { table 0.5, 0.5; }"
        ...     )
        ...     cfjax.from_bif(path)
        SCM(coin(u_coin))
    """
    file = Path(path).expanduser()
    try:
        with (gzip.open if file.suffix.lower() == ".gz" else open)(
            file, "rt", encoding="utf-8-sig"
        ) as stream:
            return SCM({}, _Parser(stream.read()).network(coupling))
    except (UnicodeError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{file} must be text in UTF-8, or gzip of that: {error}") from None
    except ValueError as error:
        raise ValueError(f"in {file}: {error}") from None


class _Entry(NamedTuple):
    kind: str  # "table", "default" or "("
    labels: list[str]
    numbers: np.ndarray
    place: int


class _Parser:
    def __init__(self, text: str) -> None:
        self.text, self.tokens, self.place = text, [*filter(None, _TOKEN.findall(text))], 0

    def network(self, coupling: Coupling) -> dict[str, CPT]:
        labels, blocks = dict[str, list[str]](), dict[str, tuple[list[str], list[_Entry]]]()
        while self.place < len(self.tokens):
            kind = self.expect("network", "variable", "probability")
            if kind == "network":
                self.words("{")
                self.expect("}")
                continue
            if kind == "probability":
                self.expect("(")
            name, *rest = self.words("{" if kind == "variable" else ")", least=1)
            if name in (labels if kind == "variable" else blocks):
                self.fail(f"{name!r} has a second {kind} block")
            if kind == "probability":
                blocks[name] = rest, list(self.entries())
            elif rest:
                self.fail("a name with spaces needs double quotes")
            else:
                labels[name] = self.labels(name)
        if not labels:
            raise ValueError("the file has no variables")
        for name in (*labels, *blocks, *(x for parents, _ in blocks.values() for x in parents)):
            if name not in labels or name not in blocks:
                missing = "probability" if name in labels else "variable"
                raise ValueError(f"{name!r} has no {missing} block")
        return {
            name: CPT(
                _domain(own), self.table(name, labels, *blocks[name]), blocks[name][0], coupling
            )
            for name, own in labels.items()
        }

    def labels(self, name: str) -> list[str]:
        for word in ("type", "discrete", "["):
            self.expect(word)
        size = " ".join(self.words("]"))
        self.expect("{")
        labels = self.words("}", least=1)
        if size != str(len(labels)) or len(set(labels)) < len(labels):
            self.fail(f"{name!r} needs {size} distinct labels; got {labels}")
        if self.expect(";", "}") == ";":
            self.expect("}")
        return labels

    def entries(self) -> Iterator[_Entry]:
        self.expect("{")
        while (kind := self.expect("(", "table", "default", "}")) != "}":
            labels, words = self.words(")") if kind == "(" else [], self.words(";")
            try:
                yield _Entry(kind, labels, np.array(words, float), self.place)
            except ValueError as error:
                self.fail(f"expected probabilities, and then ';': {error}")

    def table(
        self, name: str, labels: dict[str, list[str]], parents: list[str], entries: list[_Entry]
    ) -> np.ndarray:
        """In a `table` entry, the variable's own labels change slowest."""
        *shape, size = (len(labels[x]) for x in (*parents, name))
        if math.prod(shape) * size > _MOST_NUMBERS:
            raise ValueError(f"the table of {name!r} has over {_MOST_NUMBERS:,} cells")
        table, seen, default = np.zeros((*shape, size)), np.zeros(shape, bool), None
        for kind, row, numbers, self.place in entries:
            if len(numbers) != (expected := table.size if kind == "table" else size):
                self.fail(f"{name!r} needs {expected} probabilities here; got {len(numbers)}")
            if kind == "(" and len(row) != len(parents):
                self.fail(f"a row of {name!r} needs a label for each of {parents}; got {row}")
            for parent, label in zip(parents, row, strict=False):
                if label not in labels[parent]:
                    self.fail(f"{label!r} is no label of {parent!r}, which has {labels[parent]}")
            place = tuple(labels[x].index(label) for x, label in zip(parents, row, strict=False))
            if default is not None if kind == "default" else seen[place].any():
                self.fail(f"a row of {name!r} is given twice")
            if kind == "default":
                default = numbers
            else:
                table[place] = numbers.reshape(size, -1).T.reshape(table[place].shape)
                seen[place] = True
        if default is not None:
            table[~seen] = default
        elif not seen.all():
            row = [labels[x][i] for x, i in zip(parents, np.argwhere(~seen)[0], strict=True)]
            raise ValueError(f"the table of {name!r} has no row for ({', '.join(row)})")
        return table

    def expect(self, *choices: str) -> str:
        token = self.tokens[self.place] if self.place < len(self.tokens) else ""
        self.place += 1
        if token.lower() not in choices:
            found = repr(token[:40]) if token else "the end of the file"
            self.fail(f"expected {' or '.join(map(repr, choices))}; got {found}")
        return token.lower()

    def words(self, end: str, least: int = 0) -> list[str]:
        """Those before a mark, which is passed too."""
        start, tokens = self.place, self.tokens
        while self.place < len(tokens) and tokens[self.place] not in _MARKS:
            self.place += 1
        words = [word.strip('"') for word in tokens[start : self.place]]
        self.expect(end)
        if len(words) < least:
            self.fail(f"expected a name before {end!r}")
        return words

    def fail(self, problem: str) -> NoReturn:
        starts = (x.start() for x in _TOKEN.finditer(self.text) if x[1])
        start = next(itertools.islice(starts, self.place - 1, None), len(self.text))
        line = self.text.count("\n", 0, start) + 1
        raise ValueError(f"line {line}: {problem}")


def _domain(labels: list[str]) -> Domain:
    """If "1" had the code 0, then `x == 1` would mean another label."""
    if all(re.fullmatch(r"-?\d{1,7}(\.\d+)?", label, re.ASCII) for label in labels):
        numbers = {x: float(x) if "." in x else int(x) for x in labels}
        if len({np.float32(x) for x in numbers.values()}) == len(labels):
            return numbers
    return truths(labels) or labels
