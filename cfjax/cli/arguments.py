"""The command's flags."""

import argparse
from pathlib import Path
from typing import Any

import cfjax
from cfjax.generators.tabular.stages import METHODS

_COMMANDS = {
    "audit": ("measure a model's dependence on the attribute, and write a page", "audit.html"),
    "counterfactual": ("write what each row would have been in a group", "counterfactual.csv"),
    "predict": ("write each row with its fair prediction", "predictions.csv"),
}
_COLUMNS: dict[str, Any] = {
    "metavar": "COLUMNS",
    "action": "extend",
    "type": lambda text: [name.strip() for name in text.split(",") if name.strip()],
}


def parser() -> argparse.ArgumentParser:
    """The parser of all three commands."""
    top = argparse.ArgumentParser(prog="cfjax", description="Counterfactual fairness for tables.")
    top.add_argument("--version", action="version", version=f"cfjax {cfjax.__version__}")
    commands = top.add_subparsers(dest="command", required=True)
    for name, (purpose, out) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose.capitalize()}. COLUMNS are names with commas between them.",
            allow_abbrev=False,
        )
        _add_task(command, name, out)
        _add_generator(command.add_argument_group("the generator"))
        _add_reading(command.add_argument_group("reading a CSV file or a workbook"))
    return top


def _add_task(command: argparse.ArgumentParser, name: str, out: str) -> None:
    add = command.add_argument
    add("file", type=Path, help="a CSV file, or one that ends in .gz, .xlsx or .parquet")
    add("--sensitive", required=True, help="the attribute's columns", **_COLUMNS)
    add("--target", metavar="COLUMN", help="the label, which is kept out of the inputs")
    add("--ignore", help="other columns to keep out of the inputs", default=[], **_COLUMNS)
    add("--columns", help="the only inputs to use, beside the attribute", **_COLUMNS)
    add("--weights", metavar="COLUMN", help="each row's count, or its weight in a survey")
    add("--out", type=Path, default=Path(out), metavar="FILE", help=f"default: {out}")
    if name == "counterfactual":
        add(
            "--to", required=True, metavar="GROUP", help="a label, or one for each sensitive column"
        )
    else:
        add("--model", metavar="MODULE:ATTRIBUTE", help="default: trees trained on --target")
        add("--task", choices=["regression", "classification"], help="for the default model")
    if name == "predict":
        _add_repair(command)
    if name == "audit":
        _add_audit(command)
    if name != "audit":
        add("--fit-on", type=Path, metavar="FILE", help="learn from this table instead")
    add("--quiet", action="store_true", help="show no progress")


def _add_repair(command: argparse.ArgumentParser) -> None:
    add = command.add_mutually_exclusive_group().add_argument
    add("--strength", type=float, default=1.0, help="of PCF: from 0, none, to 1 (the default)")
    add("--max-effect", type=float, metavar="X", help="repair until the total effect is at most X")
    command.add_argument("--unaware", action="store_true", help="with --max-effect: predict "
                         "without reading the attribute")  # fmt: skip


def _add_audit(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--decisions", metavar="COLUMN", help="recorded decisions or scores, in place of a model")
    add("--threshold", type=float, metavar="X", help="the least score or probability to select")
    add("--positive", metavar="LABEL", help="the decision that selects; default: the last")
    add("--reference", metavar="GROUP", help="to compare the others with; default: the largest")
    add("--json", type=Path, metavar="FILE", help="also write the figures there")
    add("--fail-above", type=float, metavar="X", help="exit with 3 if the total effect exceeds X")
    add = command.add_mutually_exclusive_group().add_argument
    add("--beside", metavar="MODULE:ATTRIBUTE", help="a second model, to show beside the first")
    add("--max-effect", type=float, metavar="X", help="show the model's repair to X beside it")


def _add_generator(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--method", default="auto", choices=["auto", *METHODS], metavar="NAME",
                       help=f"auto (the default), {', '.join(METHODS)}")  # fmt: skip
    group.add_argument("--order", help="the other columns, causes first", **_COLUMNS)
    group.add_argument("--unaffected", help="what the attribute cannot change; default: columns "
                       "set at birth; --unaffected= for none", **_COLUMNS)  # fmt: skip
    group.add_argument("--label-unaffected", action="store_true", default=None,
                       help="the attribute does not cause --target, so compare the groups within "
                       "its values")  # fmt: skip
    group.add_argument("--seed", type=int, default=0, help="default: 0")


def _add_reading(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--sep", type=lambda sep: "\t" if sep in ("tab", r"\t") else sep,
        help="between cells: a character, or 'tab'; default: as in the header")  # fmt: skip
    add("--decimal", choices=[".", ","], metavar="MARK", help="'.' or ',', if the file cannot show")
    add("--thousands", metavar="MARK", help="between groups of digits")
    add("--encoding", default="utf-8", help="default: UTF-8")
    add("--skip-rows", type=int, default=0, metavar="N", help="lines to leave out at the top")
    add("--sheet", metavar="NAME", help="of a workbook; default: the one with the attribute")
    add("--missing", action="append", default=[], metavar="TEXT", help="a cell that is missing")
    add("--text", help="labels, even if they look like numbers", default=[], **_COLUMNS)
    add("--dates", help="dates that --model gets as dates, not as text", default=[], **_COLUMNS)
    add("--date-format", metavar="FORMAT", help="as for strptime, if the file cannot show")
