"""The tables, the generator and the model that every command starts from."""

import argparse
import dataclasses
import sys
from pathlib import Path

import pandas as pd
from tqdm.auto import tqdm

import cfjax
from cfjax.cli import files, inputs, models
from cfjax.cli.options import Options, resolve
from cfjax.fairness.decisions import UserModel
from cfjax.tables import cells
from cfjax.tables.groups import Groups
from cfjax.tables.schema import by_name

_LISTS = "sensitive", "ignore", "columns", "order", "unaffected", "text", "dates"
_ROLES = "target", "decisions", "weights"  # single columns, which are no inputs


def say(text: str) -> None:
    """Writes to standard error, above any progress bar."""
    tqdm.write(text, file=sys.stderr)


class Job:
    """Reads the files, and resolves the names in the flags."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        options = Options(**{f.name: getattr(flags, f.name) for f in dataclasses.fields(Options)})
        used = flags.columns and [*flags.columns, *flags.sensitive]
        used = used and [*used, *filter(None, (getattr(flags, role, None) for role in _ROLES))]
        options = dataclasses.replace(options, text=[*flags.text, *flags.ignore], columns=used)
        second = getattr(flags, "fit_on", None)
        self.source = self.learned = self._read(second or flags.file, options)
        self.table = self.training = self.source.table
        if second:
            if getattr(flags, "unaware", False):  # so this file need not have the attribute
                options = dataclasses.replace(
                    options, sensitive=[], columns=used or [*self.training]
                )
            self.source = self._read(flags.file, options, like=self.learned)
            self.table = self.source.table
        self.left_out = self._resolve()
        if flags.label_unaffected and not flags.target:
            raise ValueError("--label-unaffected needs --target")
        self.generator = cfjax.CounterfactualGenerator(
            flags.sensitive,
            method=flags.method,
            order=flags.order or None,
            unaffected=flags.unaffected,
            label_unaffected=flags.label_unaffected,
            random_state=flags.seed,
            progress=not flags.quiet and flags.command != "audit",
        )

    def _resolve(self) -> list[str]:
        """Gives each flag the file's own names, and lists the columns that are no inputs."""
        flags, known, named = self.flags, list(self.training), {}
        for name in _LISTS:
            if names := getattr(flags, name):
                setattr(flags, name, [resolve(one, known) for one in names])
                named[f"--{name}"] = getattr(flags, name)
        left_out = [*flags.ignore]
        for role in _ROLES:
            if given := getattr(flags, role, None):
                setattr(flags, role, name := resolve(given, known))
                named[f"--{role}"] = [name]
                left_out.append(name)
        by_name(self.training, **named)
        if both := set(left_out) & set(flags.sensitive):
            raise ValueError(
                f"the sensitive column {both.pop()!r} cannot be the target, the decisions or the "
                "weights, or ignored"
            )
        return left_out

    @property
    def weights(self) -> pd.Series | None:
        """Those of the rows that are learned from."""
        if not self.flags.weights:
            return None
        if cells.form_of(weights := self.training[self.flags.weights]) != "number":
            raise ValueError(f"--weights must name a column of numbers; {weights.name!r} is none")
        return weights

    def inputs(self, table: pd.DataFrame) -> pd.DataFrame:
        """The columns that the model and the generator see, in the file's order."""
        used = [*(self.flags.columns or table), *self.flags.sensitive]
        return table[[name for name in table if name in used and name not in self.left_out]]

    def model(self, reference: str | None) -> UserModel:
        """The user's, or a default one."""
        flags, rows = self.flags, self.inputs(self.training)
        if reference:
            return inputs.adapt(models.load(reference), self.learned, list(rows), flags.text)
        self.progress(f"Training a model of {flags.target}")
        y = self.training[flags.target]
        return models.train(rows, y, flags.sensitive, flags.task, flags.seed, self.weights)

    def fit(self) -> str:
        """Fits the generator, and gives its summary."""
        self.progress("Fitting the generator")
        rows, y = self.inputs(self.training), self.training.get(self.flags.target)
        return str(self.generator.fit(rows, y, self.weights).summary())

    def group(self, text: str, flag: str) -> tuple:
        """The group that a flag names, as the file spells it or as it is read."""
        names, wanted = self.flags.sensitive, [cells.fold(part) for part in text.split(",")]
        groups = Groups.infer([self.training[name] for name in names])
        labels = pd.DataFrame(groups.members, columns=names)
        spelt, numbers = labels.astype(str), {}
        for name in labels.columns.intersection(list(self.learned.columns)).difference(
            [*groups.bands]
        ):
            spelt[name] = self.learned.columns[name].spell(labels[name]).str.strip()
        for place, (name, part) in enumerate(zip(names, wanted, strict=False)):
            if name in groups.bands and pd.notna(number := pd.to_numeric(part, errors="coerce")):
                numbers[place], wanted[place] = number, str(groups.bands[name].label(number))
        known = dict(zip(map(",".join, spelt.to_numpy()), groups.members, strict=True))
        for spelling, member in known.items():
            if wanted in (
                [*map(cells.fold, spelling.split(","))],
                [cells.fold(str(x)) for x in member],
            ):
                return tuple(numbers.get(place, label) for place, label in enumerate(member))
        raise ValueError(f"{flag} must be one of {', '.join(sorted(known))}; got {text!r}")

    def progress(self, text: str) -> None:
        """Says what is being done, unless asked not to."""
        if not self.flags.quiet:
            say(text)

    def _read(self, path: Path, options: Options, like: files.Source | None = None) -> files.Source:
        source = files.read(path, options, like)
        table = source.table
        self.progress(f"Read {len(table):,} rows and {table.shape[1]} columns from {path}")
        return source
