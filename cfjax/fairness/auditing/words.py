"""What a report says in words, on its page and when it is printed."""

from typing import Any

import numpy as np
import pandas as pd

from cfjax.fairness.auditing.decomposition import PARTS
from cfjax.fairness.auditing.figures import Figures
from cfjax.generators.tabular import labels
from cfjax.tables.schema import names_of

REFUTATION = (
    "The generator's figure is wrong: the groups' predictions lie further apart than it allows. "
    "Either the model does not respond to the moved cells, as when it looks up recorded scores, "
    "or the generator misses a way in which the groups differ."
)
_RESTING = (
    "The flip rate, the total and direct effects and their tables rest on that stand-in. The "
    "groups' observed rates, the gap and the lower bound come from the records themselves. The "
    "gap's parts use the stand-in, and correct it by the records."
)
_ASSUMPTIONS = {
    "groups": "every association with {} is its effect",
    "labels": "{} does not affect the label, and that within labels every association with it is "
    "its effect",
    "pairs": "the pairs are true counterfactuals for {}, of rows like these",
    "edit": "the edit makes every change that another {} would make, and no other",
}
LOW_OVERLAP = 0.9
_MOST_PAIRS, _APART = 12, 1.25


def name(label: object) -> str:
    """A group or a decision, as a sentence has it."""
    return f"“{', '.join(map(str, label)) if isinstance(label, tuple) else label}”"


def share(value: float) -> str:
    """A percentage."""
    return "–" if pd.isna(value) else f"{value:.1%}"


def shared(report: Figures) -> dict[str, Any]:
    """What the text and the page both say. A `figure` gives the total effect three digits."""
    size = max(report.total_effect, report._spread / 100)
    decimals = max(0, 2 - int(f"{size:e}".split("e")[1])) if size else 3
    figure, allowed = f"{{:z,.{decimals}f}}", names_of(report.generator.allowed)
    attribute = report.generator._fitted.schema.groups.title
    title = "Path-specific effect" if allowed else "Total effect"
    number = "the recorded score" if report.fidelity else "the prediction"
    if report._classes:
        chance = "the chance" if report.fidelity else "the predicted probability"
        number = (
            f"{chance} of {'class ' * (not isinstance(report.positive, str))}{report.positive!r}"
        )
    subject = "the predicted class probabilities" if len(report._classes) > 2 else number
    subject, number = (
        x + f" for output {report.output!r}" * (report.output is not None)
        for x in (subject, number)
    )
    headline = f"{title} of {attribute} on {subject}: "
    headline += "at least " * report.refuted + figure.format(report.total_effect)
    if report.left_out:
        headline += f" (incomplete: the model depends on {'; and on '.join(report.left_out)})"
    checked = report.by_generator.dropna(subset="auc")["fits"]
    among = "the generators that fit" if checked.any() else "generators (none fits)"
    among = "generators (unchecked)" if checked.empty else among
    return {
        "figure": figure,
        "attribute": attribute,
        "unaffected": report.generator.unaffected_,
        "allowed": allowed,
        "title": title,
        "subject": subject,
        "number": number,
        "headline": headline,
        "range_title": f"Over {among}",
        "refutation": REFUTATION,
        "selected": _selected(report),
        "stand_in": report.fidelity and f"{_fidelity(report.fidelity)} {_RESTING}",
        "fits": bool(report.by_generator.loc[report.by_generator["used"], "fits"].all()),
        "pairs": _pairs(report),
        "source": (source := report.generator._fitted.source),
        "assumption": _ASSUMPTIONS[source].format(attribute),
    }


def sentences(report: Figures) -> tuple[str, str, str]:
    """What would change, what is seen, and how far to trust it."""
    return _change(report), _gap(report), _trust(report)


def _selected(report: Figures) -> str:
    """The positive decision."""
    if report.flip_rate is None:
        return ""
    if report._classes or report.record["settings"]["threshold"] is None:
        return f"the decision {name(report.positive)}"
    return (
        f"a score of {report.threshold:g} or more"
        if report.positive
        else f"a score under {report.threshold:g}"
    )


def _pairs(report: Figures) -> pd.DataFrame:
    """The pairs to show: all, or if they are many, each group's move to the reference."""
    pairs = report.by_pair
    to_reference = [to == report.reference for _, to in pairs.index]
    return pairs if len(pairs) <= _MOST_PAIRS else pairs[to_reference]


def _fidelity(found: dict[str, float]) -> str:
    facts = []
    if "r2" in found:
        facts.append(f"explains {max(found['r2'], 0):.0%} of the scores' variance")
    if "accuracy" in found:
        facts.append(
            f"gets {share(found['accuracy'])} of the decisions right, where the commonest decision "
            f"would get {share(found['commonest'])}"
            + (f" (AUC {found['auc']:.2f})" if "auc" in found else "")
        )
    return (
        "No model was at hand, so a stand-in was learned from the records. On rows that it had not "
        f"seen, it {', and '.join(facts)}."
    )


def _change(report: Figures) -> str:
    show = (words := shared(report))["figure"].format
    start = f"Had their {words['attribute']} been different, "
    if report.flip_rate is None or report.flip_rate_interval is None:
        size, (low, high) = show(report.total_effect), map(show, report.total_effect_interval)
        size = f"at least {size}" if report.refuted else f"{size} (95% interval {low} to {high})"
        return f"{start}{words['subject']} would change by {size} for the average person."
    rate, (low, high) = share(report.flip_rate), map(share, report.flip_rate_interval)
    if report.gain_rate is None or report.loss_rate is None:
        return f"{start}at least {rate} of people would get a different decision."
    among = "among other changes, " * (len(report._classes) > 2)
    return (
        f"{start}{rate} of people would get a different decision (95% interval {low} to {high}): "
        f"{among}{share(report.gain_rate)} would newly get {words['selected']}, and "
        f"{share(report.loss_rate)} would no longer get it."
    )


def _gap(report: Figures) -> str:
    show, table = (words := shared(report))["figure"].format, report.decomposition
    place = np.maximum(table["gap_low"], -table["gap_high"]).to_numpy().argmax()
    group, row = table.index[place], table.iloc[place]
    sign, way = (1, "higher") if row["gap"] >= 0 else (-1, "lower")
    sentence = (
        f"On average {words['number']} is {show(abs(row['gap']))} {way} for {name(group)} than "
        f"for {name(report.reference)}"
    )
    if row["gap_low"] <= 0 <= row["gap_high"]:
        return f"{sentence}, which chance alone could give."
    if report._corrected:  # the parts rest on what true pairs have refuted
        return f"{sentence}."
    rest = (
        "those held fixed"
        if words["source"] == "groups"
        else "other differences between the groups"
    )
    parts = [
        f"{show(sign * row['direct'])} comes from {words['attribute']} itself",
        f"{show(sign * row['indirect'])} from the columns that it affects",
        *[f"{show(sign * row['spurious'])} from {rest}"] * bool(row["spurious_stderr"]),
    ]
    doubt = ", though the groups overlap too little to be sure" * bool(row["overlap"] < LOW_OVERLAP)
    return f"{sentence}, of which {', '.join(parts[:-1])} and {parts[-1]}{doubt}."


def _trust(report: Figures) -> str:
    words = shared(report)
    if report.refuted:
        return (
            "The estimate of what people would have been in another group proved wrong, so only "
            "the figures that do not need it are given."
        )
    basis = "an estimate of what each person would have been in another group"
    if report.on_pairs is not None:
        true, generated = map(words["figure"].format, report.on_pairs["effect"].iloc[:2])
        basis += (
            f", which gives a mean change of {generated} where "
            f"{report.on_pairs['pairs'].iloc[0]:,} true pairs show {true}"
            + ", and is corrected for that"
            * report._corrected
        )
    elif words["source"] in ("edit", "pairs"):
        basis += ", made by an edit" if words["source"] == "edit" else ", learned from true pairs"
    elif not words["fits"]:
        basis += ", which failed its check against real rows"
    elif report.by_generator.loc[report.by_generator["used"], "auc"].notna().all():
        basis += ", which passed its check against real rows but cannot be proved"
    else:
        basis += ", which could not be checked"
    basis += ", and on a stand-in for the model" * bool(report.fidelity)
    basis += "; it is incomplete, as the model reads cells that cannot be moved" * bool(
        report.left_out
    )
    if (table := report.by_reading) is not None and table["effect"].max() > _APART * table[
        "effect"
    ].min():
        (reading, other), show = next(table.loc[~table["used"], "effect"].items()), words["figure"]
        basis += (
            f"; if instead {reading}, which the data cannot rule out, the mean change in the "
            f"prediction is {show.format(other)} and not {show.format(report.total_effect)}"
        )
    is_open = report.generator.reading_ == labels.UNSEEN and "y" not in report.record["sha256"]
    if is_open and report.on_pairs is None:
        basis += (
            "; it is far too high if the groups' rows differ in their labels for other reasons, "
            "which cannot be seen without them"
        )
    return f"The first figure rests on {basis}."


def text(report: Figures) -> str:
    """The printout."""
    words = shared(report)
    given = ", except through the columns held fixed" if words["unaffected"] else ""
    lines = [
        *(line for part in report._each for line in _figures(part)),
        f"Assumes that {words['assumption']}{given}.",
        f"Held fixed: {', '.join(words['unaffected']) or 'no column'}.",
        *(f"Leaves out the allowed effect through {name}." for name in words["allowed"]),
        *filter(None, [words["stand_in"]]),
        *(line for part in report._each for line in _tables(part)),
    ]
    return "\n".join([*lines, "", *report.notes])


def _figures(report: Figures) -> list[str]:
    show, figures = shared(report)["figure"].format, {}
    if not report.refuted:
        figures["95% interval"] = " to ".join(map(show, report.total_effect_interval))
        if report._has_bound:
            figures["lower bound, by no generator"] = show(report.lower_bound)
        if shared(report)["source"] in ("groups", "labels"):
            figures["with the attribute permuted"] = (
                f"{show(report.permuted_effect)} ± {show(report.permuted_spread)}"
            )
        if shared(report)["source"] != "edit":
            title = shared(report)["range_title"].lower()
            figures[title] = " to ".join(map(show, report.effect_range))
    figures["direct effect (attribute only)"] = show(report.direct_effect)
    if report.flip_rate is not None and report.flip_rate_interval:
        rate, (low, high) = share(report.flip_rate), map(share, report.flip_rate_interval)
        figures["decisions that would differ"] = f"at least {rate}"
        if report.gain_rate is not None and report.loss_rate is not None:
            figures["decisions that would differ"] = f"{rate} ({low} to {high})"
            figures["  to and from the positive one"] = (
                f"{share(report.gain_rate)} and {share(report.loss_rate)}"
            )
    return [
        shared(report)["headline"],
        *[f"  {REFUTATION}"] * report.refuted,
        *(f"  {name + ':':33}{figure}" for name, figure in figures.items()),
    ]


def _tables(report: Figures) -> list[str]:
    show = shared(report)["figure"].format
    parts = report.decomposition
    top = report.top_rows.head(5)
    errors = {x: parts[x].map(show) + " ± " + parts[f"{x}_stderr"].map(show) for x in PARTS}
    tables = {
        "As observed": report.group_metrics.filter(regex="(?<!_low)(?<!_high)$"),
        f"The gap to {report.reference!r}": pd.DataFrame(errors).assign(overlap=parts["overlap"]),
    }
    if not report.refuted:
        tables |= {
            "By group": report.by_group.drop(columns=["flip_low", "flip_high"], errors="ignore"),
            "By generator": report.by_generator,
            "By the reading of the label": report.by_reading,
            "On held-out true pairs": report.on_pairs,
            "Columns that carry most of it": report.by_column.head(8),
            "Rows that change most, by rank": top.set_axis(range(1, len(top) + 1)),
        }
    if report.trade_off is not None and not report.refuted:
        effects = report.trade_off.pivot(
            index=["strength", "error"], columns="graded_by", values="effect"
        )
        title = "At each strength, PCF's error, and the effect that other generators find left"
        tables[title] = effects.rename_axis(columns=None).reset_index("error")
    lines = []
    for title, table in tables.items():
        if table is None:
            continue
        formats = dict.fromkeys(("auc", "error"), "{:.4g}".format) | {
            "impact_ratio": "{:.2f}".format
        }
        formats |= dict.fromkeys(table.filter(regex="_rate$|^overlap$"), share)
        shown = table.rename_axis(index=[None] * table.index.nlevels)
        lines += ["", title + f" (output {report.output!r})" * (report.output is not None)]
        lines.append(shown.to_string(float_format=show, formatters=formats))
    return lines
