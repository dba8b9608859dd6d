import pickle

import numpy as np
import pandas as pd
import pytest

import cfjax
from cfjax.tables.block import Block
from tests.helpers import sentences


def missed(generator, data):
    """The squared error of the counterfactuals, over that of no change."""
    moved = generator.counterfactual(data.worlds[0], to=1, groups=np.zeros(len(data.a), int))
    return np.sum((moved - data.worlds[1]) ** 2) / np.sum(np.diff(data.worlds, axis=0) ** 2)


@pytest.fixture(scope="module")
def data():
    return sentences(1500)


@pytest.fixture(scope="module")
def within(data):
    return cfjax.CounterfactualGenerator(label_unaffected=True).fit(data.x, data.y, groups=data.a)


def test_rows_move_as_far_as_they_show_their_group(data, within):
    shift = cfjax.CounterfactualGenerator(method="shift", label_unaffected=True)
    assert within.method_ == "reflection"
    assert within.check_.passed
    assert missed(within, data) < 0.6 * missed(shift.fit(data.x, data.y, groups=data.a), data)


@pytest.mark.parametrize("size", [0.5, 6])
def test_a_constant_change_is_a_shift(size):
    rng = np.random.default_rng(0)
    a, gap = rng.integers(2, size=400), size * rng.normal(size=120) / 120**0.5
    x = rng.normal(size=(400, 120)) + np.outer(a, gap)
    generator = cfjax.CounterfactualGenerator().fit(x, groups=a)
    change = (generator.counterfactual(x, to=1, groups=a) - x)[a == 0]
    assert generator.method_ == "shift"
    assert np.allclose(change, x[a == 1].mean(axis=0) - x[a == 0].mean(axis=0), atol=1e-4)


def test_it_says_which_reading_of_the_label_it_took(data, within):
    with pytest.warns(UserWarning, match="The label goes with the group"):
        across = cfjax.CounterfactualGenerator().fit(data.x, data.y, groups=data.a)
    assert "may affect the label" in across.summary()
    assert "within labels" in within.summary()
    assert missed(within, data) < missed(across, data) / 2
    with pytest.raises(ValueError, match="fit needs y"):
        cfjax.CounterfactualGenerator(label_unaffected=True).fit(data.x, groups=data.a)
    with pytest.raises(ValueError, match="all but determines the group"):
        cfjax.CounterfactualGenerator(label_unaffected=True).fit(data.x, data.a, groups=data.a)


@pytest.mark.parametrize("kind", ["classes", "numbers"])
def test_an_ordinary_table_is_compared_within_labels(kind):
    rng = np.random.default_rng(0)
    skill = rng.normal(size=6000)
    y = skill + rng.normal(size=6000) / 2
    y = np.where(y > 0, "high", "low") if kind == "classes" else y
    male = rng.random(6000) < (
        np.where(y == "high", 0.8, 0.2) if kind == "classes" else 1 / (1 + np.exp(-y))
    )
    X = pd.DataFrame({"male": male, "score": skill + 0.5 * male})
    generator = cfjax.CounterfactualGenerator("male", method="shift", label_unaffected=True)
    change = generator.fit(X, y).counterfactual(X, to=True)["score"] - X["score"]
    assert change[~male].mean() == pytest.approx(0.5, abs=4 * 2 / 6000**0.5)
    assert X.groupby("male")["score"].mean().diff().iloc[1] > 1.2


def test_the_fit_knows_its_own_error():
    scores = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        y = rng.integers(2, size=150)
        a = 1 * (rng.random(150) < 0.2 + 0.6 * y)
        x = rng.normal(size=(150, 101)) + y[:, None] + a[:, None] / 4
        fitted = cfjax.CounterfactualGenerator(label_unaffected=True).fit(x, y, groups=a)._fitted
        one, groups = x[:1], np.arange(2)[:, None]  # groups are numbered as they appear
        each = [fitted, *(fitted.perturbed(rng) for _ in range(20))]
        found = [(1 - 2 * a[0]) * np.mean(f.embedding.move(one, *groups) - one) for f in each]
        scores.append((found[0] - 0.25) / np.std(found[1:]))
    assert abs(np.mean(scores)) < 1  # shrinking the label's slopes leaves a bias, which it counts
    assert 0.6 < np.std(scores) < 1.5


def test_pairs_teach_what_the_groups_cannot(data, within):
    twins = pd.DataFrame(data.twins).iloc[::5]
    paired = cfjax.CounterfactualGenerator().fit(data.x, groups=data.a, pairs=twins)
    assert paired.method_ == "pairs"
    assert missed(paired, data) < missed(within, data)
    check = paired.pair_check_
    assert abs(check.error - missed(paired, data)) < 4 * check.stderr + 0.01


def employees(count, seed=0):
    """The groups differ in tenure by selection. No unpaired rows show that the bonus flips."""
    rng = np.random.default_rng(seed)
    tenure, u, v = rng.normal(size=(3, count))
    worlds = [
        pd.DataFrame(
            {
                "sex": sex,
                "tenure": tenure,
                "pay": u + g + 0.5 * g * tenure,
                "bonus": (1 - 2 * g) * v,
            }
        )
        for g, sex in enumerate("FM")
    ]
    male = tenure + rng.normal(size=count) > 0
    own, other = (pd.concat([worlds[0][x], worlds[1][~x]]).sort_index() for x in (~male, male))
    return own, other, worlds


def test_pairs_serve_an_ordinary_table(tmp_path):
    X, twins, _ = employees(400)
    generator = cfjax.CounterfactualGenerator("sex").fit(X, pairs=twins.sample(60, random_state=0))
    assert (generator.method_, generator.unaffected_) == ("pairs", ["tenure"])
    women, men = employees(200, seed=1)[2]
    moved = generator.counterfactual(women, to="M")
    assert (moved[["pay", "bonus"]] - men[["pay", "bonus"]]).abs().mean().max() < 0.05
    cfjax.save(generator, tmp_path / "file")
    loaded = cfjax.load(tmp_path / "file")
    assert loaded.counterfactual(women, to="M").equals(moved)
    assert loaded.summary() == generator.summary()

    named = cfjax.CounterfactualGenerator("sex", method="shift", unaffected=["tenure"])
    assert named.fit(X, pairs=twins.drop(columns="sex")).pair_check_.error > 0.5


def test_pairs_link_groups_by_way_of_others():
    rng = np.random.default_rng(0)
    a, u = np.arange(300) % 3, rng.normal(size=(300, 110))
    gaps = rng.normal(size=(3, 110))
    twins = pd.DataFrame(u + gaps[0]).assign(group=0)[a > 0][:60]
    generator = cfjax.CounterfactualGenerator().fit(u + gaps[a], groups=a, pairs=twins)
    assert np.allclose(
        generator.counterfactual(u + gaps[a], to=2, groups=a), u + gaps[2], atol=0.01
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.set_axis(x.index + 1), "X has no row 50"),
        (lambda x: x.assign(sex="M"), "in another group than its row"),
        (lambda x: x.drop(columns="pay"), "lacks 'pay'"),
        (lambda x: x[:3], "10 rows or more"),
        (lambda x: x.to_numpy()[:20], "no index"),
    ],
)
def test_bad_pairs_are_refused(change, message):
    X, twins, _ = employees(50)
    with pytest.raises(ValueError, match=message):
        cfjax.CounterfactualGenerator("sex").fit(X, pairs=change(twins))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8"])
def test_moved_vectors_could_exist(data, dtype):
    x = data.x[:300] / np.linalg.norm(data.x[:300], axis=1, keepdims=True)
    x, a = (x * (200 if dtype == "int8" else 1)).astype(dtype), data.a[:300]
    moved = cfjax.CounterfactualGenerator().fit(x, groups=a).counterfactual(x, to=1, groups=a)
    assert moved.dtype == dtype
    assert np.array_equal(moved[a == 1], x[a == 1])
    assert (moved != x)[a == 0].any(axis=1).mean() > 0.9
    if dtype != "int8":
        assert np.allclose(np.linalg.norm(moved.astype(float), axis=1), 1, atol=2e-3)


def test_an_embedding_moves_beside_other_columns(data, tmp_path):
    rng, a = np.random.default_rng(0), data.a[:400]
    vectors = pd.DataFrame(data.x[:400]).add_prefix("e").assign(e7=0.0)
    vectors.iloc[3] = np.nan
    others = {"sex": np.array(["F", "M"])[a], "age": rng.integers(20, 60, 400)}
    X = pd.concat([pd.DataFrame(others), vectors], axis=1).assign(pay=rng.normal(size=400) + 3 * a)
    generator = cfjax.CounterfactualGenerator("sex").fit(X := X.set_axis(X.index[::-1]))
    assert generator._fitted.schema.block.names == tuple(vectors)
    moved = generator.counterfactual(X, to="M")
    assert moved.dtypes.equals(X.dtypes)
    assert moved[["age", "e7"]].equals(X[["age", "e7"]])
    assert moved.isna().equals(X.isna())
    assert (moved["pay"] - X["pay"])[a == 0].mean() == pytest.approx(3, abs=0.4)
    shuffled = X.sample(frac=1, axis=1, random_state=0)
    assert generator.counterfactual(shuffled, to="M").equals(moved[shuffled.columns])
    cfjax.save(generator, tmp_path / "file")
    for copy in (cfjax.load(tmp_path / "file"), pickle.loads(pickle.dumps(generator))):
        assert copy.counterfactual(X, to="M").equals(moved)
    with pytest.raises(ValueError, match="no column 'e9'"):
        generator.counterfactual(X.drop(columns="e9"), to="M")
    with pytest.raises(ValueError, match="'e9' has 400 infinite"):
        generator.counterfactual(X.assign(e9=np.inf), to="M")


def test_limits_on_columns():
    rng = np.random.default_rng(0)
    assert not Block.find(pd.DataFrame(rng.normal(size=(30, 100))), [], 101, 500).names
    with pytest.raises(ValueError, match="4,097 dense columns, and the limit is 4,096"):
        cfjax.CounterfactualGenerator().fit(rng.normal(size=(30, 4097)), groups=np.arange(30) % 2)
    with pytest.raises(ValueError, match="the limit is 500"):
        cfjax.CounterfactualGenerator(0).fit(rng.integers(2, size=(30, 600)))


def test_a_change_that_the_pairs_could_have_missed_stays_open():
    rng = np.random.default_rng(0)
    a, (u, v) = rng.integers(3, size=3000), rng.random((2, 3000))

    def world(a):
        return pd.DataFrame({"a": a, "rare": u < 0.03 + 0.05 * (a == 1), "x": v + (a == 2)})

    X, twins = world(a), world(1 - a)[(a < 2) & (u > 0.08)][:30]
    assert not cfjax.CounterfactualGenerator("a").fit(X, pairs=twins).unaffected_
