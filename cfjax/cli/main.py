"""`cfjax audit`, `cfjax counterfactual` and `cfjax predict`."""

import argparse
import dataclasses
import sys
import warnings
from pathlib import Path
from typing import BinaryIO

import pandas as pd
from pandas.api.types import infer_dtype
from tqdm.auto import tqdm

import cfjax
from cfjax._checks import check_choice, check_share
from cfjax._files import replacing
from cfjax.cli import arguments, files, models, runtime
from cfjax.cli.dialect import Dialect
from cfjax.fairness.auditing import page
from cfjax.fairness.models import UserModel
from cfjax.tables.groups import Groups
from cfjax.tables.schema import by_name

_LISTS = ("sensitive", "ignore", "order", "unaffected", "text", "dates")


def main() -> None:
    """Runs the command line. A problem that the user can fix takes one line."""
    flags = arguments.parser().parse_args()
    runtime.configure()
    warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
    try:
        run(flags)
    except Exception as error:
        if notes := getattr(error, "__notes__", ()):  # the user's model raised it
            sys.exit(f"error: {error!r}. {' '.join(notes)}")
        if isinstance(error, ValueError | TypeError | LookupError | OSError | FloatingPointError):
            sys.exit(f"error: {error}")
        raise
    except KeyboardInterrupt:
        sys.exit(130)


def run(flags: argparse.Namespace) -> None:
    """Does one command. The output is opened first, so that a bad path fails before the work."""
    for name in _LISTS:
        setattr(
            flags, name, [part.strip() for text in getattr(flags, name) for part in text.split(",")]
        )
    if flags.command != "counterfactual" and not (flags.model or flags.target):
        raise ValueError("give a --model, or a --target to train a default one on")
    check_share("--strength", getattr(flags, "strength", 1))
    for source in filter(None, (flags.file, getattr(flags, "fit_on", None))):
        if flags.out.exists() and source.exists() and flags.out.samefile(source):
            raise ValueError(f"--out would overwrite the input {source}")
    job = _Job(flags)
    with replacing(flags.out) as file:
        getattr(job, flags.command)(file)
    print(f"Wrote {flags.out}")


def _say(text: str) -> None:
    tqdm.write(text, file=sys.stderr)


class _Job:
    """The tables and the generator that every command starts from."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        self.dialect = Dialect(
            **{f.name: getattr(flags, f.name) for f in dataclasses.fields(Dialect)}
        )
        self.dialect = dataclasses.replace(self.dialect, text=[*flags.text, *flags.ignore])
        source = getattr(flags, "fit_on", None)
        self.table = self.training = self._read(source or flags.file)
        if source:  # a column of labels stays one, even if this file's all look like numbers
            text = [name for name, cells in self.training.items() if infer_dtype(cells) == "string"]
            self.dialect = dataclasses.replace(self.dialect, text=text)
            self.table = self._read(flags.file)
        target = [flags.target] if flags.target else []
        named = {f"--{name}": getattr(flags, name) for name in _LISTS} | {"--target": target}
        by_name(self.training, **named)
        self.left_out = [*target, *flags.ignore]
        if both := set(self.left_out) & set(flags.sensitive):
            raise ValueError(
                f"the sensitive column {both.pop()!r} cannot be the target, or ignored"
            )
        self.generator = cfjax.CounterfactualGenerator(
            flags.sensitive,
            method=flags.method,
            order=flags.order or None,
            unaffected=flags.unaffected,
            random_state=flags.seed,
            progress=not flags.quiet and flags.command != "audit",
        )

    def audit(self, file: BinaryIO) -> None:
        report = cfjax.audit(
            self._model(),
            self._inputs(self.table),
            self.table[self.flags.target] if self.flags.target else None,
            generator=self.generator,
            random_state=self.flags.seed,
            progress=not self.flags.quiet,
        )
        source = f"The table is {self.flags.file.name}, and the model is "
        source += (
            self.flags.model
            or f"gradient-boosted trees trained on it to predict {self.flags.target}"
        )
        report = dataclasses.replace(report, notes=(f"{source}.", *report.notes))
        file.write(page.render(report).encode())
        print(report)

    def counterfactual(self, file: BinaryIO) -> None:
        groups = Groups.infer([self.training[name] for name in self.flags.sensitive])
        spelt = {",".join(map(str, member)): member for member in groups.members}
        to = next((text for text in spelt if text.lower() == self.flags.to.lower()), self.flags.to)
        check_choice("--to", to, sorted(spelt))
        self._fit()
        self._write(self.generator.counterfactual(self.table, spelt[to]), file)

    def predict(self, file: BinaryIO) -> None:
        fair = cfjax.PCF(self._model(), generator=self.generator, strength=self.flags.strength)
        self._fit()
        fair.fit(self._inputs(self.training))
        self._progress("Predicting")
        outputs = fair._mix(self._inputs(self.table))
        if hasattr(fair, "classes_"):
            new = pd.DataFrame(outputs, columns=fair.classes_).add_prefix("fair_probability_")
            new.insert(0, "fair_prediction", fair.classes_[outputs.argmax(axis=1)])
        else:
            new = pd.DataFrame(outputs).add_prefix("fair_prediction_")
            new = new if outputs.ndim > 1 else new.set_axis(["fair_prediction"], axis=1)
        if taken := set(new.columns) & set(self.table.columns):
            raise ValueError(f"the table already has a column {taken.pop()!r}; rename it")
        self._write(pd.concat([self.table, new.set_axis(self.table.index)], axis=1), file)

    def _read(self, path: Path) -> pd.DataFrame:
        table = files.read(path, self.dialect, self.flags.sensitive)
        columns = by_name(table, **{"--sensitive": self.flags.sensitive})
        for name in self.flags.sensitive:
            labels = pd.Series(columns[name].dropna().unique()).astype(str)
            if (twins := labels[labels.str.lower().duplicated(keep=False)]).any():
                raise ValueError(
                    f"{path}: {name!r} spells a group in several ways: {sorted(twins)[:4]}"
                )
        self._progress(f"Read {len(table):,} rows and {table.shape[1]} columns from {path}")
        return table

    def _inputs(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.drop(columns=self.left_out, errors="ignore")

    def _model(self) -> UserModel:
        flags = self.flags
        if flags.model:
            return models.load(flags.model)
        self._progress(f"Training a model of {flags.target}")
        y = self.training[flags.target]
        return models.train(self._inputs(self.training), y, flags.sensitive, flags.task, flags.seed)

    def _fit(self) -> None:
        self._progress("Fitting the generator")
        print(self.generator.fit(self._inputs(self.training)).summary())

    def _write(self, table: pd.DataFrame, file: BinaryIO) -> None:
        files.write(table, file, self.flags.out, self.dialect)

    def _progress(self, text: str) -> None:
        if not self.flags.quiet:
            _say(text)
