"""Numbers as text, with either decimal mark."""

import re

import pandas as pd

from cfjax.cli.options import Options, where

_SPACES = " '’\u00a0\u202f"
_DRESSED = rf"[-+−($€£¥ ]*\d+([.,{_SPACES}]\d+)*[-%)$€£¥{_SPACES}]*"
_DOTTED_DATE_OR_ADDRESS = r"\d+\.\d{1,2}\.\d+|\d+(\.\d+){3}"
OTHER_MARK = {".": ",", ",": "."}


def are_numbers(cells: pd.Series, decimal: str, options: Options) -> pd.Series:
    """Which cells are numbers, with this decimal mark and perhaps marks between thousands."""
    point, gap = re.escape(decimal), _gap(decimal, options)
    grouped = rf"[1-9]\d{{0,2}}({gap}\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}}"
    return cells.str.fullmatch(
        rf"[-+−]?((\d+|{grouped})({point}\d*)?|{point}\d+)([eE][-+]?\d+)?"
    ) & ~cells.str.contains(f"{point}.*{point}")


def _gap(decimal: str, options: Options) -> str:
    # Unless the user says so, digits with plain spaces between may be a telephone number.
    marks = OTHER_MARK[decimal] + _SPACES[decimal == "." :]
    return f"(?:[{marks}]|{re.escape(options.thousands)})" if options.thousands else f"[{marks}]"


def parse(cells: pd.Series, decimal: str, options: Options) -> pd.Series | None:
    """The numbers, or None if they are whole and too long for 64 bits."""
    plain = cells.str.replace(_gap(decimal, options), "", regex=True)
    plain = plain.str.replace(decimal, ".").str.replace("−", "-")
    if not plain.str.fullmatch(r"[-+]?\d+").all():
        return plain.astype(float)
    whole = pd.to_numeric(plain.astype(object), errors="coerce")
    return whole if whole.dtype.kind in "iu" else None


def spell(numbers: pd.Series, decimal: str, width: int = 0) -> pd.Series:
    """Numbers as text, padded with zeros to a width."""
    return numbers.astype(str).str.removesuffix(".0").str.replace(".", decimal).str.zfill(width)


def decimal_mark(columns: list[pd.Series], options: Options, sep: str, known: str | None) -> str:
    """The mark that the flags give, or that most columns need, or that is `known` already."""
    if given := options.decimal or OTHER_MARK.get(options.thousands or ""):
        return given
    votes, doubtful = dict.fromkeys(OTHER_MARK, 0), []
    for cells in columns:
        fits = [mark for mark in votes if are_numbers(cells, mark, options).all()]
        if len(fits) == 1:
            votes[fits[0]] += 1
        elif fits:  # a point is in doubt only beside semicolons, and a comma but beside commas
            marks = {",": "$^", ";": "[.,]"}.get(sep, ",")
            doubtful.append(cells[cells.str.contains(marks)])
    if sep == "," and votes[","] and not known:  # "1,2" may as well be a list
        return "."
    if any(votes.values()):
        return max(votes, key=votes.__getitem__)
    for cells in doubtful:
        if len(cells) and not known:
            raise ValueError(
                f"{where(cells)}, whose mark may be a decimal one or stand between thousands; "
                "pass --decimal='.' or --decimal=','"
            )
    return known or "."


def refuse_if_numeric(cells: pd.Series, is_number: pd.Series) -> None:
    """Numbers that were read as labels would give a wrong result with no sign of it."""
    dressed = cells.str.fullmatch(_DRESSED) & ~cells.str.fullmatch(_DOTTED_DATE_OR_ADDRESS)
    numeric, odd = is_number | dressed, cells[~is_number]
    few_words = cells[~numeric].nunique() <= 3 and cells[numeric].nunique() > 10
    one_word = (~numeric).sum() == 1 and len(cells) > 4
    if numeric.mean() < 0.9 and not (few_words or one_word):
        return
    if (marked := odd[dressed[~is_number]]).empty:
        fix = f"if it means a missing value, pass --missing={odd.iloc[0]!r}"
    elif marked.str.fullmatch(rf"[+-]?[\d.,{_SPACES}]+").all():
        odd, fix = marked, "say how numbers are written, as in --decimal=',' or --thousands=' '"
    else:
        odd, fix = marked, "save the column as plain numbers, with no units or other signs"
    raise ValueError(
        f"{where(odd)}, among numbers; {fix}. If the column holds labels, pass "
        f"--text={cells.name!r}"
    )
