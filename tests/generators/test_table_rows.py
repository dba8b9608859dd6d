"""Counterfactual rows of a table with every kind of column."""

import datetime
import decimal
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pytest
from scipy import stats

import cfjax
from cfjax.tables import frames, schema
from cfjax.tables.schema import Schema
from tests.helpers import assert_mean

pytestmark = pytest.mark.long
ROWS = 3000


def messy(rows=ROWS, seed=0):
    rng = np.random.default_rng(seed)
    a, z = (rng.random(rows) < 0.4).astype(int), rng.normal(size=(9, rows))
    frame = pd.DataFrame(
        {
            "sex": np.array(["F", "M"])[a],
            "height": (a + z[0]).astype("float32"),
            "wealth": 1e12 * np.exp(0.8 * a + z[1]),
            "share": rng.beta(1 + 2 * a, 2),
            "flag": 2 * a + z[0] + z[2] > 1,
            "bit": (2.5 * a + z[3] > 1).astype("int8"),
            "visits": pd.array(rng.poisson(0.5 + 3 * a), "Int64"),
            "gain": np.where(a + z[4] > 1.5, np.exp(8 + z[5]), 0),
            "job": np.array(["=a", "b", "c"])[np.digitize(a + z[6], [0, 1])],
            "grade": pd.cut(
                a + z[7], [-9, -0.5, 0.5, 1.5, 9], labels=["low", "mid", "high", "top"]
            ),
            "hired": pd.Timestamp("2020-01-01") + pd.to_timedelta((300 * (a + z[8])).round(), "D"),
            "town": [f"town {i}" for i in rng.integers(500, size=rows)],
            "id": rng.permutation(rows),
            "constant": 7,
        }
    ).set_axis([f"row {i}" for i in range(rows)])
    for name in ("share", "job", "visits"):
        frame[name] = frame[name].mask(rng.random(rows) < 0.05)
    return frame


X = messy()
MEN = X["sex"] == "M"


@pytest.fixture(scope="module")
def generator():
    with pytest.warns(UserWarning, match="carried through unchanged") as told:
        fitted = cfjax.CounterfactualGenerator("sex").fit(X)
    assert sorted(str(w.message).split("'")[1] for w in told) == ["constant", "id"]
    return fitted


@pytest.fixture(scope="module")
def as_men(generator):
    return generator.counterfactual(X, to="M")


def test_rows_keep_their_shape_and_own_group_is_exact(as_men):
    pd.testing.assert_series_equal(as_men.dtypes, X.dtypes)
    pd.testing.assert_frame_equal(as_men.isna(), X.isna())
    pd.testing.assert_frame_equal(as_men[MEN], X[MEN], check_exact=True)
    pd.testing.assert_frame_equal(as_men[["town", "id", "constant"]], X[["town", "id", "constant"]])
    assert (as_men["sex"] == "M").all()


def test_cells_stay_in_their_support(as_men):
    for name in ("height", "wealth", "share", "gain", "hired"):
        assert as_men[name].dropna().between(X[name].min(), X[name].max()).all(), name
    for name in ("bit", "visits", "job", "grade"):
        assert set(as_men[name].dropna()) <= set(X[name].dropna()), name
    assert (as_men["hired"] == as_men["hired"].dt.normalize()).all()


@pytest.mark.parametrize("name", list(X.columns[1:11]))
def test_moved_rows_are_distributed_like_the_group(generator, name):
    new = messy(seed=1)
    moved = generator.counterfactual(new[new["sex"] == "F"], to="M")

    def distance(rows):
        both = pd.concat([rows[name].dropna(), new[new["sex"] == "M"][name].dropna()])
        ranks, count = pd.factorize(both, sort=True)[0], rows[name].count()
        return stats.ks_2samp(ranks[:count], ranks[count:], method="asymp").statistic

    assert distance(moved) < 0.08 < 0.2 < distance(new[new["sex"] == "F"])  # chance gives 0.04


def test_the_choice_and_the_check_are_told(generator):
    assert generator.check_.passed
    assert f"Method: {generator.method_}, because {generator.reason_}" in str(generator)
    assert generator.groups_ == ["F", "M"]


def test_a_row_depends_on_nothing_but_itself(generator, as_men):
    shuffled = X.sample(frac=1, random_state=0).iloc[:, ::-1].assign(extra=1)
    shuffled["grade"] = shuffled["grade"].cat.reorder_categories(["top", "low", "high", "mid"])
    result = generator.counterfactual(shuffled.reset_index(), to="M").set_index("index")
    result = result.loc[X.index, X.columns].astype(X.dtypes)
    pd.testing.assert_frame_equal(result, as_men, check_exact=True, check_names=False)
    for label in X.index[:5]:
        alone = generator.counterfactual(X.loc[[label]], to="M")
        pd.testing.assert_frame_equal(alone, as_men.loc[[label]], check_exact=True)
    assert generator.counterfactual(X[:0], to="M").dtypes.equals(X.dtypes)


def test_outliers_and_new_levels_give_finite_rows(generator):
    rows = X[~MEN][:4].assign(height=[1e30, -1e30, 0, 0], gain=1e300, job="new", visits=10**9)
    with pytest.warns(UserWarning, match="far outside the range.*'gain', 'height', 'visits'"):
        moved = generator.counterfactual(rows, to="M")
    assert np.isfinite(moved[["height", "wealth", "gain", "visits"]].astype(float)).all(axis=None)
    assert (moved["job"] == "new").all()


def test_a_generator_saves_and_loads(generator, as_men, tmp_path):
    cfjax.save(generator, tmp_path / "file")
    loaded = cfjax.load(tmp_path / "file")
    pd.testing.assert_frame_equal(loaded.counterfactual(X, to="M"), as_men, check_exact=True)
    assert loaded.summary() == generator.summary()


def test_a_generator_of_format_1_still_gives_the_same_rows():
    """The input is saved too: a row's draw turns on its last bit, and `exp` varies with the CPU."""
    folder = Path(__file__).parents[1] / "saved"
    rows = pd.read_parquet(folder / "generator_v1_input.parquet")
    expected = pd.read_csv(folder / "generator_v1.csv", index_col=0, parse_dates=["hired"])
    moved = cfjax.load(folder / "generator_v1.safetensors").counterfactual(rows, to="M")
    pd.testing.assert_frame_equal(moved, expected.astype(X.dtypes), rtol=1e-3, atol=1e-4)


def test_other_kinds_of_table_give_the_same_rows():
    rows = X[["height"]].assign(sex=1.0 * MEN).astype(float).reset_index(drop=True)

    def move(table, sensitive="sex", **weights):
        generator = cfjax.CounterfactualGenerator(sensitive).fit(table, **weights)
        return generator.counterfactual(table, to=1)

    expected = move(rows)
    np.testing.assert_array_equal(move(rows.to_numpy(), sensitive=1), expected)
    more = {"id": [None, *range(2**60, 2**60 + ROWS - 1)], "tags": [[i] for i in range(ROWS)]}
    with pytest.warns(UserWarning, match="carried"):
        moved = move(polars.DataFrame(rows.to_dict("list") | more))
    assert moved.equals(polars.DataFrame(expected.to_dict("list") | more))


def test_sparse_columns_give_the_same_rows_as_dense_ones(generator, as_men):
    kinds = {"bit": pd.SparseDtype("int8", 0), "gain": pd.SparseDtype(float, 0.0)}
    sparse = X.astype(kinds)
    assert Schema.infer(sparse, ["sex"], None).with_rules(sparse) == generator._fitted.schema
    pd.testing.assert_frame_equal(generator.counterfactual(sparse, "M"), as_men.astype(kinds))


def test_weights_in_another_order_are_refused():
    with pytest.raises(ValueError, match="sample_weight has another index"):
        cfjax.CounterfactualGenerator("sex").fit(X, sample_weight=(1 + X["bit"]).iloc[::-1])


def test_weights_are_the_same_as_repeated_rows():
    rows, weights = X[["sex", "height", "id"]][:1500], np.resize([0, 1, 5], 1500)
    with pytest.warns(UserWarning, match="'id' is carried"):
        weighted, repeated = (
            cfjax.CounterfactualGenerator("sex").fit(table, sample_weight=w)
            for table, w in ((rows, weights), (rows.iloc[np.repeat(range(1500), weights)], None))
        )
    assert weighted.counterfactual(rows, "M").equals(repeated.counterfactual(rows, "M"))
    assert np.bincount(frames.repeats(np.repeat([0.1, 0.3], 50)) // 50).tolist() == [25, 75]


def test_a_pickled_estimator_predicts_the_same_in_a_new_process(tmp_path):
    from sklearn.linear_model import LinearRegression

    rows = X[["height"]].assign(sex=MEN)
    fair = cfjax.PCF(LinearRegression().fit(rows, X["wealth"]), "sex").fit(rows)
    (tmp_path / "file").write_bytes(pickle.dumps((fair, rows, fair.predict(rows))))
    code = (
        "import pickle; f, X, y = pickle.load(open('file', 'rb')); assert (f.predict(X) == y).all()"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=False).returncode == 0


COLUMNS = {
    "zoned": lambda v: pd.to_datetime(v * 86400, unit="s").dt.tz_localize("Europe/Paris"),
    "date": lambda v: v.map(lambda n: datetime.date(2000, 1, 1) + datetime.timedelta(n)),
    "duration": lambda v: pd.to_timedelta(v, "h"),
    "decimal": lambda v: v.map(lambda n: decimal.Decimal(n) / 100),
    "objects": lambda v: v.astype(object),
    "nullable": lambda v: (v / 10).astype("Float32").mask(v % 9 == 0),
    "arrow": lambda v: v.astype("int32[pyarrow]"),
    "unsigned": lambda v: (v % 200).astype("uint8"),
    "huge": lambda v: v * 10**12,
    "boolean": lambda v: (v > 300).astype("boolean").mask(v % 9 == 0),
    "string": lambda v: (v % 4).astype("string").mask(v % 9 == 0),
    "mixed": lambda v: (v % 3).map({0: 1, 1: "1", 2: "x"}),
    "sparse": lambda v: (v % 4).astype(pd.SparseDtype(int, 0)),
    "sparse floats": lambda v: v.mask(v % 9 == 0).astype(pd.SparseDtype(float)),
    "large codes": lambda v: (v % 5 + 2**60).astype("Int64").mask(v % 9 == 0),
    "text dates": lambda v: pd.to_datetime(v, unit="D").astype(str).mask(v % 9 == 0),
    "arrow dates": lambda v: pd.to_datetime(v, unit="D", utc=True).astype(
        "timestamp[s, tz=Asia/Tokyo][pyarrow]"
    ),
    "arrow decimal": lambda v: COLUMNS["decimal"](v).astype(pd.ArrowDtype(pa.decimal128(6, 2))),
    "bands": lambda v: pd.cut(v, 5),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_any_dtype_is_read_and_written_back(kind):
    values = pd.Series(np.random.default_rng(0).integers(1, 900, size=300))
    frame = pd.DataFrame({0: COLUMNS[kind](values), "group": values % 2})
    frame = frame.iloc[np.argsort(frame[0].isna(), kind="stable")].reset_index(drop=True)
    found, count = Schema.infer(frame, ["group"], ()), frame[0].count()
    order = np.arange(len(frame))[::-1]  # so missing cells are filled, and others emptied
    rows = found.read(frame)
    expected = frame.iloc[order].reset_index(drop=True)
    pd.testing.assert_frame_equal(found.write(frame, rows, rows.take(order)), expected)
    numbers, encoding = rows.numbers[:count], found.encoding
    x = encoding.expand(encoding.encode(numbers, np.full_like(numbers, 0.3), fitting=True))
    inner = abs((numbers[:, 0] - numbers.min()) / np.ptp(numbers) - 0.5) < 0.45
    inner = inner if found.fields[0].scale else slice(None)
    np.testing.assert_allclose(encoding.decode(x, numbers)[inner], numbers[inner], rtol=1e-6)


def test_identical_rows_draw_apart():
    rng = np.random.default_rng(0)
    a = rng.integers(2, size=4000)
    frame = pd.DataFrame({"a": a, "score": (0.4 * a + 4 * rng.normal(size=4000)).round()})
    moved = cfjax.CounterfactualGenerator("a").fit(frame).counterfactual(frame, to=1)
    gap = np.diff(frame.groupby("a")["score"].mean())
    assert_mean((moved - frame)["score"][a == 0], gap)
    assert moved[(a == 0) & (frame["score"] == 0)]["score"].nunique() > 1


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (X.assign(sex=X["sex"].mask(X["id"] < 3)), {}, "'sex' has 3 missing values"),
        (X.assign(sex=X["sex"].mask(X["id"] < 1, "X")), {}, "group 'X' of 'sex' has one row"),
        (X[MEN], {}, "between 2 and 100 groups; got 1"),
        (X.assign(sex=X["height"].astype(str)), {}, "100 groups; got [23],"),
        (X[:0], {}, "no rows"),
        (X.assign(height=np.inf * X["height"] + X["bit"]), {}, "'height' has 3000 infinite"),
        (X.rename(columns={"id": "job"}), {}, "more than one column named 'job'"),
        (X.drop(columns="sex"), {}, "no column 'sex'.*it has 'height'"),
        (X, {"unaffected": "hight"}, "no column 'hight', which unaffected names"),
        (X, {"unaffected": "sex"}, "both sensitive and unaffected"),
        (X, {"order": ["height"]}, "it has 'bit' 0 times"),
        (X, {"order": list(X), "method": "shift"}, "order needs method"),
        (X, {"method": "gan"}, "one of auto, shift"),
        (pd.DataFrame(np.zeros((2, 501))).assign(sex=[0, 1]), {}, "502 columns.*limit is 500"),
    ],
)
def test_bad_tables_are_named(rows, settings, message):
    with pytest.raises(ValueError, match=message):
        cfjax.CounterfactualGenerator("sex", **settings).fit(rows)


def test_an_unaffected_column_that_cannot_be_used_is_told():
    with pytest.warns(UserWarning, match="'id' is not conditioned on"):
        cfjax.CounterfactualGenerator("sex", unaffected="id").fit(X[["sex", "id"]])


def test_too_many_rows_are_refused(monkeypatch):
    monkeypatch.setattr(schema, "MOST_ROWS", 100)
    with pytest.raises(ValueError, match="more than 100 rows"):
        cfjax.CounterfactualGenerator("sex").fit(X)


@pytest.mark.parametrize(
    ("rows", "to", "message"),
    [
        (X, "X", "group 'X' was not seen in fit; the groups are 'F', 'M'"),
        (X.assign(sex="Z"), "M", "group 'Z' was not seen"),
        (X.assign(sex=None), "M", "'sex' has 3000 missing"),
        (X.drop(columns="gain"), "M", "no column 'gain'"),
        (X.assign(bit=X["bit"].astype(str)), "M", "'bit' has '.', where in fit it had"),
        (X.assign(height="tall"), "M", "'height' held numbers.*'tall'"),
    ],
)
def test_bad_rows_are_named(generator, rows, to, message):
    with pytest.raises(ValueError, match=message):
        generator.counterfactual(rows, to=to)
