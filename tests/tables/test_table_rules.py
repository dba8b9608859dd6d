"""Moved rows keep their table's rules, and every way in which the groups differ is modelled."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import cfjax
from cfjax.tables import names
from cfjax.tables.schema import Rows, Schema, stack
from tests.helpers import assert_mean

ROWS = 3000


def staff(seed):
    rng = np.random.default_rng(seed)
    male, u = rng.random(ROWS) < 0.5, rng.random((5, ROWS))
    base, bonus = rng.lognormal([3 + 0.5 * male, 2 - 0.4 * male], 0.6).round(2)
    start = pd.Timestamp("2020") + pd.to_timedelta(rng.integers(900, size=ROWS) + 200 * male, "D")
    job = np.where(u[0] < 0.5, 3 * male, rng.integers(5, size=ROWS))
    school, bills = rng.binomial(9, 0.4 + 0.2 * male), rng.poisson(3 + 2 * male)
    married = u[1] < 0.3 + 0.3 * male
    shop = 60 * (u[2] < 0.2 + 0.6 * male) + rng.integers(60, size=ROWS)
    frame = pd.DataFrame(
        {
            "sex": np.where(male, "M", "F"),
            "base": base,
            "bonus": bonus,
            "total": (base + bonus).round(2),
            "log_base": np.log(base),
            "well_paid": base > 30,
            "start": start,
            "end": start + pd.to_timedelta(rng.exponential(10 + 50 * male).round(), "D"),
            "school": school,
            "grade": [f"grade {n}" for n in school],
            "bills": bills,
            "paid": rng.binomial(bills, 0.9 - 0.3 * male),
            "role": np.where(married, np.where(male, "Husband", "Wife"), rng.choice([*"ab"], ROWS)),
            "births": rng.poisson(1.0 * ~male),
            "insured": u[3] < 0.2 + 0.5 * male,
            "premium": np.where(u[3] < 0.2 + 0.5 * male, rng.normal(100, 10, ROWS), np.nan),
            "shop": [f"shop {n}" for n in shop],
            "city": [f"city {n // 20}" for n in shop],
            "age": rng.integers(20, 60, ROWS) + 3 * male,
        }
    )
    frame["generation"] = np.where(frame["age"] > 40, "older", "younger")
    return frame.join(pd.get_dummies(np.array(["cook", "aide", "nurse", "driver", "temp"])[job]))


def assert_could_exist(rows):
    men, shop = rows["sex"] == "M", rows["shop"].str[5:].astype(int)
    rules = {
        "sum": np.isclose(rows["total"], rows["base"] + rows["bonus"], rtol=0, atol=1e-9),
        "curve": np.isclose(rows["log_base"], np.log(rows["base"]), rtol=1e-3),
        "step": (rows["well_paid"] == (rows["base"] > 30)) | rows["base"].between(29.9, 30.1),
        "dates": rows["end"] >= rows["start"],
        "counts": rows["paid"] <= rows["bills"],
        "label": rows["grade"] == "grade " + rows["school"].astype(str),
        "one-hot": rows[["cook", "aide", "nurse", "driver", "temp"]].sum(axis=1) == 1,
        "level": rows["role"] != np.where(men, "Wife", "Husband"),
        "count": ~men | (rows["births"] == 0),
        "missing": rows["premium"].notna() == rows["insured"],
        "code": rows["city"] == "city " + (shop // 20).astype(str),
    }
    assert [name for name, holds in rules.items() if not holds.all()] == []


X = staff(0)


@pytest.fixture(scope="module")
def generator():
    return cfjax.CounterfactualGenerator("sex", method="transport").fit(X)


@pytest.mark.long
@pytest.mark.parametrize("to", ["F", "M"])
def test_moved_rows_keep_the_rules_and_look_like_the_group(generator, to):
    new = staff(1)
    moved, real = generator.counterfactual(new[new["sex"] != to], to), new[new["sex"] == to]
    assert_could_exist(moved)
    assert moved.dtypes.equals(new.dtypes)
    for measure in (
        lambda rows: rows["total"],
        lambda rows: (rows["end"] - rows["start"]).dt.days,
        lambda rows: rows["paid"],
        lambda rows: rows["driver"],
        lambda rows: rows["premium"].isna(),
        lambda rows: rows["shop"].str[5:].astype(int),
    ):  # the fit, the moved rows and the real ones all have their chance
        assert_mean(measure(moved), measure(real).mean(), stderrs=4 * 3**0.5)
    assert moved["premium"].std() == pytest.approx(10, rel=0.15)  # filled cells have their spread


@pytest.mark.parametrize("seed", range(4))
def test_the_rules_hold_whatever_a_generator_gives(seed):
    frame, rng = staff(seed), np.random.default_rng(seed)
    schema = Schema.infer(frame, ["sex"], None).with_rules(frame)
    encoding, rows = schema.encoding, schema.read(frame)
    noise = rng.random((ROWS, encoding.noise_size))
    seen = encoding.split(schema.columns(rows), noise)
    before = pd.DataFrame(stack(seen, schema.parts, ROWS)).ffill().bfill().to_numpy()
    after = np.where([part.affected for part in schema.parts], rng.permuted(before, axis=0), before)
    numbers = stack(encoding.join(seen, before, after, 1 - rows.a, noise), schema.fields, ROWS)
    moved = schema.write(frame, rows, Rows(numbers, 1 - rows.a, rows.vectors))
    assert_could_exist(moved)
    assert (moved["base"] != frame["base"]).mean() > 0.99


def test_independent_columns_have_no_rules():
    rng = np.random.default_rng(0)
    blocks = rng.normal(size=(300, 20)), rng.random((300, 20)) < np.linspace(0.01, 0.5, 20)
    frame = pd.DataFrame(np.hstack([*blocks, rng.poisson(np.arange(1, 21), (300, 20))]))
    encoding = Schema.infer(frame, ["39"], None).with_rules(frame).encoding
    assert not encoding.derivations
    assert not encoding.constraints


@pytest.mark.long
def test_a_new_row_that_breaks_a_sum_keeps_its_remainder(generator):
    moved = generator.counterfactual(X.assign(total=X["total"] + 1), "M")
    np.testing.assert_allclose(moved["total"] - moved["base"] - moved["bonus"], 1)


@pytest.mark.long
def test_rules_are_told_and_saved(generator, tmp_path):
    for text in ("total = base + bonus", "missing in: premium", "classes: shop", "at birth"):
        assert text in generator.summary()
    cfjax.save(generator, tmp_path / "file")
    loaded = cfjax.load(tmp_path / "file")
    assert loaded.counterfactual(X, "F").equals(generator.counterfactual(X, "F"))
    assert loaded.summary() == generator.summary()


@pytest.mark.long
def test_what_is_set_at_birth_stays(generator):
    assert generator.unaffected_ == ["age", "generation"]
    assert generator.counterfactual(X, "M")[generator.unaffected_].equals(X[generator.unaffected_])


def test_a_proxy_of_the_attribute_is_not_held():
    def held(frame, sensitive, unaffected=None):
        fields = Schema.infer(frame, [sensitive], unaffected).fields
        return [field.name for field in fields if not field.affected]

    assert held(X, "sex", []) == []
    proxy = X["sex"].mask(X.index % 50 == 0, "F")
    assert held(X[["sex", "age"]].assign(ethnicity=proxy), "sex") == ["age"]
    assert held(X[["sex", "age"]].assign(over_age_25=X["age"] > 25), "over_age_25") == ["sex"]
    race = np.array(["a", "b", "c", "d"])[X.index % 4]
    assert held(X[["sex", "age"]].assign(race=race, hispanic=race == "b"), "race") == ["age", "sex"]


@pytest.mark.long
def test_blanks_rounding_and_the_calendar_are_kept():
    day = X["start"].dt
    frame = X[["sex", "base", "premium"]].assign(
        cost=(X["base"] + X["premium"].fillna(0)).round(),
        day=day.strftime("%Y%m%d").astype(int),
        weekday=day.day_name(),
        month=day.month,
    )
    generator = cfjax.CounterfactualGenerator("sex", method="transport").fit(frame)
    rows = generator.counterfactual(frame[frame["sex"] == "F"], "M")
    assert (abs(rows["cost"] - rows["base"] - rows["premium"].fillna(0)) <= 0.5 + 1e-9).all()
    assert_mean(rows["premium"].isna(), 0.3, stderrs=4 * 2**0.5)
    day = pd.to_datetime(rows["day"].astype(str), format="%Y%m%d").dt
    assert (rows["weekday"] == day.day_name()).all()
    assert (rows["month"] == day.month).all()
    assert (rows["day"] != frame["day"][rows.index]).mean() > 0.9


def test_names_of_traits():
    for name in (
        "Age (years)",
        "DOB",
        "birth_date",
        "applicantAge",
        "native-country",
        "birth_year",
    ):
        assert names.birth_trait(name), name
    for name in ("account_age", "age_at_first_arrest", "wage", "race_time", "birth_weight", "s"):
        assert not names.birth_trait(name), name
    assert names.birth_trait("race_Other", flag=True)
    for name in ("white_collar", "sex_offence", "race_discrimination_claim"):
        assert not names.birth_trait(name, flag=True), name


RNG = np.random.default_rng(2)
MALE = RNG.random(ROWS) < 0.5
LEVEL = 150 * (RNG.random(ROWS) < 0.1 + 0.8 * MALE) + RNG.integers(150, size=ROWS)
CODES = RNG.choice(90_000, 300, replace=False) + 10_000
PERSON = 2 * RNG.integers(40, size=ROWS) + MALE
RANK = stats.rankdata(RNG.normal(MALE)).astype(int)


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("employer_id", LEVEL, "label"),
        ("area", CODES[LEVEL], "label"),
        ("occupation", RNG.permutation(300)[LEVEL], "label"),
        ("zip", RNG.integers(1000, 1060, ROWS), "label"),
        ("salary", 1000 * RNG.permutation(300)[LEVEL], "number"),
        ("year", 1950 + RNG.binomial(60, 0.4 + 0.2 * MALE), "number"),
        ("lines_of_code", RNG.normal(200 + 10 * MALE, 30).round(), "number"),
        ("step", (31214 * 1.031 ** (RNG.integers(24, size=ROWS) + MALE)).round(), "number"),
        ("load", RNG.normal(40, 8, 600).round()[2 * (np.arange(ROWS) % 200) + MALE], "number"),
        ("born", pd.to_datetime(RANK, unit="D").strftime("%m/%d/%Y"), "date"),
        ("card_number", 4 * 10**15 + PERSON * 7919, "it looks like an identifier"),
        ("merit", RANK, "number"),
        ("joined", pd.to_datetime(RANK, unit="D").astype(str), "date"),
        ("ticket", RNG.permutation(ROWS), "it looks like an identifier"),
        ("customerID", RANK, "it looks like an identifier"),
        ("national_id", [f"N{n}" for n in PERSON], "it looks like an identifier"),
        ("surname", [f"N{n}" for n in LEVEL], "it looks like an identifier"),
        ("note", [f"rang {n} times on that day" for n in RANK], "it looks like free text"),
    ],
)
def test_only_identifiers_and_free_text_are_carried(name, cells, kind):
    schema = Schema.infer(pd.DataFrame({"male": MALE, name: cells}), ["male"], None)
    assert (schema.carried.get(name) or schema.fields[0].form) == kind


@pytest.mark.long
@pytest.mark.parametrize(
    ("cells", "model"),
    [
        ([f"e{n:03}" for n in LEVEL], lambda cells: cells >= "e150"),
        (CODES[LEVEL], lambda cells: cells.isin(CODES[150:])),
        (RANK, lambda cells: cells / ROWS),
        (np.where(LEVEL < 150, np.nan, RANK), pd.isna),
        (np.where(LEVEL < 150, None, "yes"), pd.isna),
    ],
)
def test_an_effect_through_any_column_is_found(cells, model):
    frame = pd.DataFrame({"male": MALE, "x": cells})
    moved = cfjax.CounterfactualGenerator("male").fit(frame).counterfactual(frame[~MALE], True)
    before = 1.0 * model(frame["x"])
    gap = abs(before[MALE].mean() - before[~MALE].mean())  # each model moves rows one way only
    assert_mean(abs(1.0 * model(moved["x"]) - before[~MALE]), gap)


@pytest.mark.long
def test_a_graph_moves_missing_cells_and_keeps_sums():
    frame = X[["sex", "base", "bonus", "total", "premium"]]
    graph = {"base": ["sex"], "bonus": ["sex"], "total": ["base", "bonus"], "premium": ["sex"]}
    generator = cfjax.CounterfactualGenerator("sex", graph=graph).fit(frame)
    moved = generator.counterfactual(frame[frame["sex"] == "F"], "M")
    np.testing.assert_allclose(moved["total"], moved["base"] + moved["bonus"])
    assert_mean(moved["premium"].isna(), 0.3, stderrs=4 * 2**0.5)


def test_spellings_are_one_label_and_stay_as_they_were():
    city = RNG.choice(["York", "York", "york", "York ", "Leeds"], ROWS)
    frame = pd.DataFrame({"city": city, "x": RNG.normal(city == "Leeds")})
    with pytest.warns(UserWarning, match="'city'.*taken as one, such as 'York' and"):
        generator = cfjax.CounterfactualGenerator("city").fit(frame)
    assert generator.groups_ == ["Leeds", "York"]
    moved = generator.counterfactual(frame, "YORK")
    assert moved["city"].tolist() == np.where(city == "Leeds", "York", city).tolist()
    frame = frame.assign(male=MALE, grade=np.where(MALE, "A", "a"))
    labels = [field.labels for field in Schema.infer(frame, ["male"], None).fields[:2]]
    assert labels == [("Leeds", "York"), ("A", "a")]  # the groups tell the grades apart


def test_times_in_several_zones_are_the_same_instants():
    times = pd.Series(pd.to_datetime(RANK, unit="h", utc=True))
    zones = RNG.choice(["Asia/Tokyo", "Europe/Paris"], ROWS).tolist()
    mixed = pd.Series([*map(pd.Timestamp.tz_convert, times, zones)], dtype=object)
    plain, moved = (
        cfjax.CounterfactualGenerator("male").fit(frame).counterfactual(frame, True)["seen"]
        for frame in (pd.DataFrame({"male": MALE, "seen": cells}) for cells in (times, mixed))
    )
    assert moved.tolist() == plain.tolist() != times.tolist()
    assert [str(time.tz) for time in moved] == zones


def test_a_saved_generator_holds_no_carried_value(tmp_path):
    frame = pd.DataFrame({"male": MALE, "x": RANK, "patient": [f"QQ-{n}" for n in PERSON]})
    with pytest.warns(UserWarning, match="'patient' is carried"):
        cfjax.save(cfjax.CounterfactualGenerator("male").fit(frame), tmp_path / "file")
    assert b"QQ-" not in (tmp_path / "file").read_bytes()
