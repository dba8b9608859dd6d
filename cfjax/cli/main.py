"""`cfjax audit`, `cfjax counterfactual` and `cfjax predict`."""

import argparse
import dataclasses
import io
import sys
import warnings
from pathlib import Path
from typing import BinaryIO

import pandas as pd
from tqdm.auto import tqdm

import cfjax
from cfjax._checks import check_share
from cfjax._files import replacing
from cfjax.cli import arguments, files, inputs, models, runtime
from cfjax.cli.options import Options, resolve
from cfjax.fairness.models import UserModel
from cfjax.tables.cells import fold
from cfjax.tables.groups import Groups
from cfjax.tables.schema import by_name

_LISTS = ("sensitive", "ignore", "order", "unaffected", "text", "dates")


def main() -> None:
    """Runs the command line. A problem that the user can fix takes one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # what the terminal cannot show is escaped
        sys.stdout.reconfigure(errors="backslashreplace")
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
    """Does one command. The output is opened before the work, and complete before any printing."""
    if not flags.sensitive:
        raise ValueError("--sensitive must name a column")
    if flags.command != "audit":
        files.check_writable(flags.out)
    if flags.command != "counterfactual" and not (flags.model or flags.target):
        raise ValueError("give a --model, or a --target to train a default one on")
    check_share("--strength", getattr(flags, "strength", 1))
    for source in filter(None, (flags.file, getattr(flags, "fit_on", None))):
        if flags.out.exists() and source.exists() and flags.out.samefile(source):
            raise ValueError(f"--out would overwrite the input {source}")
    job = _Job(flags)
    with replacing(flags.out) as file:
        summary = getattr(job, flags.command)(file)
    print(f"{summary}\nWrote {flags.out}")


def _say(text: str) -> None:
    tqdm.write(text, file=sys.stderr)


def _predictions(fair: cfjax.PCF, rows: pd.DataFrame) -> pd.DataFrame:
    """The decisions, and a classifier's probabilities. Several outputs are numbered from 0."""
    found = pd.DataFrame(fair.predict(rows)).infer_objects()
    outputs = [f"_{place}" for place in found] if found.shape[1] > 1 else [""]
    parts = [found.set_axis(outputs, axis=1).add_prefix("fair_prediction")]
    if hasattr(fair, "classes_"):
        shares = fair.predict_proba(rows)
        if isinstance(shares, list):
            parts += [
                pd.DataFrame(one, columns=classes).add_prefix(f"fair_probability{output}_")
                for output, one, classes in zip(outputs, shares, fair.classes_, strict=True)
            ]
        else:
            names = fair.classes_ if len(outputs) == 1 else None
            parts.append(pd.DataFrame(shares, columns=names).add_prefix("fair_probability_"))
    return pd.concat(parts, axis=1)


class _Job:
    """The tables and the generator that every command starts from."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        options = Options(**{f.name: getattr(flags, f.name) for f in dataclasses.fields(Options)})
        options = dataclasses.replace(options, text=[*flags.text, *flags.ignore])
        second = getattr(flags, "fit_on", None)
        self.source = self.learned = self._read(second or flags.file, options)
        self.table = self.training = self.source.table
        if second:
            self.source = self._read(flags.file, options, like=self.learned)
            self.table = self.source.table
        known = list(self.training)
        for name in _LISTS:
            if names := getattr(flags, name):
                setattr(flags, name, [resolve(one, known) for one in names])
        flags.target = flags.target and resolve(flags.target, known)
        target = [flags.target] if flags.target else []
        named = {f"--{name}": getattr(flags, name) or () for name in _LISTS} | {"--target": target}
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

    def audit(self, file: BinaryIO) -> str:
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
        file.write(report._page().encode(errors="replace"))
        return str(report)

    def counterfactual(self, file: BinaryIO) -> str:
        to = self._group()
        summary = self._fit()
        self._write(self.generator.counterfactual(self.table, to), file)
        return summary

    def predict(self, file: BinaryIO) -> str:
        fair = cfjax.PCF(self._model(), generator=self.generator, strength=self.flags.strength)
        summary = self._fit()
        fair.fit(self._inputs(self.training))
        self._progress("Predicting")
        new = _predictions(fair, self._inputs(self.table))
        if taken := set(new.columns) & set(self.table.columns):
            raise ValueError(f"the table already has a column {taken.pop()!r}; rename it")
        self._write(pd.concat([self.table, new.set_axis(self.table.index)], axis=1), file)
        return summary

    def _group(self) -> tuple:
        """The group that `--to` names, as the file spells it or as it is read."""
        names = self.flags.sensitive
        members = Groups.infer([self.training[name] for name in names]).members
        labels = pd.DataFrame(members, columns=names)
        spelt = labels.astype(str)
        for name in labels.columns.intersection(list(self.learned.columns)):
            spelt[name] = self.learned.columns[name].spell(labels[name]).str.strip()
        known = dict(zip(map(",".join, spelt.to_numpy()), members, strict=True))
        wanted = [fold(part) for part in self.flags.to.split(",")]
        for text, member in known.items():
            if wanted in (list(map(fold, text.split(","))), [fold(str(x)) for x in member]):
                return member
        raise ValueError(f"--to must be one of {', '.join(sorted(known))}; got {self.flags.to!r}")

    def _read(self, path: Path, options: Options, like: files.Source | None = None) -> files.Source:
        source = files.read(path, options, like)
        table = source.table
        self._progress(f"Read {len(table):,} rows and {table.shape[1]} columns from {path}")
        return source

    def _inputs(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.drop(columns=self.left_out, errors="ignore")

    def _model(self) -> UserModel:
        flags = self.flags
        if flags.model:
            given = list(self._inputs(self.training))
            return inputs.adapt(models.load(flags.model), self.learned, given, flags.text)
        self._progress(f"Training a model of {flags.target}")
        y = self.training[flags.target]
        return models.train(self._inputs(self.training), y, flags.sensitive, flags.task, flags.seed)

    def _fit(self) -> str:
        self._progress("Fitting the generator")
        return str(self.generator.fit(self._inputs(self.training)).summary())

    def _write(self, table: pd.DataFrame, file: BinaryIO) -> None:
        files.write(table, self.source, file, self.flags.out)

    def _progress(self, text: str) -> None:
        if not self.flags.quiet:
            _say(text)
