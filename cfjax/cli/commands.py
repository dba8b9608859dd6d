"""The commands. Each writes its files, and gives what to print and why it fails, if it does."""

import dataclasses
from typing import BinaryIO

import pandas as pd

import cfjax
from cfjax.cli import files
from cfjax.cli.job import Job
from cfjax.fairness.decisions import UserModel
from cfjax.tables.cells import fold

Outcome = tuple[str, str | None]


def audit(job: Job, page: BinaryIO, json: BinaryIO | None = None) -> Outcome:
    """Audits the model or the recorded decisions, and perhaps a second model."""
    flags, table = job.flags, job.table
    rows, y = job.inputs(table), table[flags.target] if flags.target else None
    reference = flags.reference and job.group(flags.reference, "--reference")
    model = table[flags.decisions] if flags.decisions else job.model(flags.model)
    positive = flags.positive and _label(flags.positive, model, y)
    other = flags.beside and job.model(flags.beside)

    def run(
        model: UserModel, generator: cfjax.CounterfactualGenerator, name: str, positive: object
    ) -> cfjax.Report:
        report = cfjax.audit(
            model,
            rows,
            y,
            generator=generator,
            threshold=flags.threshold,
            positive=positive,
            reference=reference,
            sample_weight=job.weights,
            random_state=flags.seed,
            progress=not flags.quiet,
        )
        settings = {"table": flags.file.name, **report.record["settings"], "model": name}
        return dataclasses.replace(report, record=report.record | {"settings": settings})

    name = flags.model or f"gradient-boosted trees, trained on this table to predict {flags.target}"
    name = f"as recorded in {flags.decisions}" if flags.decisions else name
    report, second = run(model, job.generator, name, positive), None
    names = "The model", flags.beside or "Repaired"
    text = str(report)
    if flags.max_effect is not None:
        job.progress("Repairing")
        other = cfjax.Repair(
            model, max_effect=flags.max_effect, generator=report.generator, random_state=flags.seed
        )
        other.fit(rows, sample_weight=job.weights)
    if other is not None:
        positive = report.positive if len(report._classes) > 2 else positive
        second = run(other, report.generator, names[1], positive)
        text += f"\n\n{report.beside(second, names).to_string(float_format='{:.4g}'.format)}"
    page.write(report._page(beside=second, names=names).encode(errors="replace"))
    if json:
        json.write(report.to_json().encode())
    return text, None if flags.fail_above is None else _failure(report, flags.fail_above)


def _label(text: str, model: UserModel, y: pd.Series | None) -> object:
    """The decision that `--positive` spells. The audit refuses one that is not known."""
    known = model.unique() if isinstance(model, pd.Series) else getattr(model, "classes_", ())
    labels = [*known, *(() if y is None else y.unique()), 0, 1, False, True]
    return next((label for label in labels if fold(str(label)) == fold(text)), text)


def _failure(report: cfjax.Report, limit: float) -> str | None:
    """A figure that may be too low cannot pass."""
    for part in report.outputs.values() or [report]:
        if (effect := max(part.total_effect, part.lower_bound)) > limit:
            return f"the total effect, {effect:.4g}, is above {limit:g}"
        if part.refuted or part.left_out:
            why = "only a lower bound" if part.refuted else "incomplete"
            return f"the total effect is {why}, so it may be above {limit:g}"
    return None


def counterfactual(job: Job, file: BinaryIO) -> Outcome:
    """Writes each row as it would have been in a group."""
    to = job.group(job.flags.to, "--to")
    summary = job.fit()
    files.write(job.generator.counterfactual(job.table, to), job.source, file, job.flags.out)
    return summary, None


def predict(job: Job, file: BinaryIO) -> Outcome:
    """Writes each row with its prediction by PCF, or by a repair."""
    flags, model = job.flags, job.model(job.flags.model)
    summary, rows = job.fit(), job.inputs(job.training)
    fair: cfjax.PCF | cfjax.Repair
    if flags.max_effect is None:
        fair = cfjax.PCF(model, generator=job.generator, strength=flags.strength).fit(rows)
    else:
        job.progress("Repairing")
        settings = {
            "max_effect": flags.max_effect,
            "unaware": flags.unaware,
            "random_state": flags.seed,
        }
        fair = cfjax.Repair(model, generator=job.generator, **settings)
        y = job.training[flags.target] if flags.target else None
        summary += f"\n{fair.fit(rows, y, job.weights).summary()}"
    job.progress("Predicting")
    new = _predictions(fair, job.inputs(job.table))
    if taken := set(new.columns) & set(job.table.columns):
        raise ValueError(f"the table already has a column {taken.pop()!r}; rename it")
    table = pd.concat([job.table, new.set_axis(job.table.index)], axis=1)
    files.write(table, job.source, file, flags.out)
    return summary, None


def _predictions(fair: cfjax.PCF | cfjax.Repair, rows: pd.DataFrame) -> pd.DataFrame:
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
