"""Reads the text of dagitty (Textor and others, 2016), for which Python has no small parser."""

import itertools
import re
from typing import NamedTuple

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|<->|->|<-|--|-?[\w.]+|\S')
ARROWS = ("->", "<-", "<->", "--")
_HIDDEN = {"latent", "unobserved", "u", "l"}
_DEEPEST = 20


class Parsed(NamedTuple):
    """The nodes, those that are marked as hidden, and each edge with its arrow in the middle."""

    nodes: list[str]
    hidden: set[str]
    edges: list[tuple[str, str, str]]


def parse(text: str) -> Parsed:
    """Takes `dag { x -> {m y}; x <-> y; u [latent] }`, or the statements alone."""
    tokens, found = _TOKEN.findall(text), Parsed([], set(), [])
    if "{" in tokens[1:3] and tokens[0].lower() in (
        "dag",
        "digraph",
        "mag",
        "pdag",
        "pag",
        "graph",
    ):
        if tokens[0].lower() not in ("dag", "digraph"):
            raise ValueError(f"the graph must be a dag; got a {tokens[0]}")
        tokens = tokens[tokens.index("{") :]
    _statements(["}", *tokens[::-1]], found, 0)
    return found


def _statements(stack: list[str], found: Parsed, depth: int) -> list[str]:
    """Reads through a closing brace, and gives the nodes that were named."""
    named = list[str]()
    while stack and stack[-1] != "}":
        if stack[-1] in ";,":
            stack.pop()
        elif stack[-2:-1] == ["="]:  # a setting, such as the drawing's box
            del stack[-3:]
        else:
            named += _chain(stack, found, depth)
    if depth > _DEEPEST or not stack or (len(stack) == 1) != (depth == 0):
        raise ValueError("the graph's text has braces that do not match")
    stack.pop()
    return named


def _chain(stack: list[str], found: Parsed, depth: int) -> list[str]:
    named, left, arrow = list[str](), list[str](), ""
    while True:
        if (token := stack.pop() if stack else "}") == "{" and depth <= _DEEPEST:
            right = _statements(stack, found, depth + 1)
        elif re.fullmatch(r'".*"|-?[\w.]+', token, re.DOTALL):
            right = [re.sub(r"\\(.)", r"\1", token[1:-1]) if token[0] == '"' else token]
            found.nodes.extend(right)
        else:
            raise ValueError(f"the graph's text has {token!r} where a node should be")
        if "dir" in (marks := _marks(stack)):
            raise ValueError("the graph's text mixes DOT's dir= with dagitty's arrows: use one")
        if "selected" in marks:
            raise ValueError(f"the graph selects rows by {right[0]!r}, which a proxy cannot undo")
        if marks & _HIDDEN and not arrow:
            found.hidden.update(right)
        found.edges.extend((a, arrow, b) for a, b in itertools.product(left, right))
        named += right
        if not stack or stack[-1] not in ARROWS:
            return named
        left, arrow = right, stack.pop()


def _marks(stack: list[str]) -> set[str]:
    """The names in square brackets, if any come next."""
    marks, before = set[str](), ""
    if stack[-1:] == ["["]:
        if "]" not in stack:
            raise ValueError("the graph's text has a [ that is never closed")
        while (token := stack.pop()) != "]":
            marks |= set() if before == "=" else {token.lower()}
            before = token
    return marks
