import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import special

import cfjax
from cfjax import CPT, SCM, Var
from cfjax.inference.elimination import couplings, exact
from experiments._problems import networks
from tests.helpers import assert_mean, assert_right, long

COUPLINGS = ["gumbel", "ordered"]
a, b, c = map(Var, "abc")


def chain(length, stay=0.9):
    move = CPT([0, 1], [[stay, 1 - stay], [1 - stay, stay]], "last_x")
    return cfjax.Process(length, {}, {"x": move}, {"last_x": 0})


@pytest.fixture(scope="module")
def weather():
    return SCM(
        {},
        {
            "a": CPT(["dry", "wet"], [0.7, 0.3]),
            "b": CPT(["low", "mid", "high"], [[0.6, 0.4, 0], [0.1, 0.3, 0.6]], "a"),
            "c": CPT(["no", "yes"], [[0.9, 0.1], [0.5, 0.5], [0.2, 0.8]], "b"),
        },
    )


@pytest.mark.parametrize("coupling", COUPLINGS)
@pytest.mark.parametrize("seed", [0, 1, *long(*range(2, 8))])
def test_counterfactuals_equal_brute_force(key, seed, coupling):
    model, event, given, answer = networks.question(seed, coupling)
    found = cfjax.probability(key, model, event, given)
    assert found.method == "exact"
    assert found.value == pytest.approx(answer, rel=1e-9)
    assert_right(cfjax.probability(key, model, event, given, method="sequential"), answer, 0.2)


@pytest.mark.parametrize("coupling", COUPLINGS)
@pytest.mark.parametrize(("worlds", "size"), [(2, 5), (3, 4), (4, 4)])
def test_a_coupling_has_its_tables_as_margins(coupling, worlds, size):
    rng = np.random.default_rng(worlds)
    taken = np.array([*itertools.product(range(size), repeat=worlds)])
    for trial in range(6):  # with ties, zeros and tiny cells
        p = (
            rng.choice([0, 1, 1, 2, 1e-12, rng.random()], (worlds, size))
            + np.eye(size)[trial % size]
        )
        p /= p.sum(axis=1, keepdims=True)
        with np.errstate(all="ignore"):
            logs = np.broadcast_to(np.log(p), (len(taken), worlds, size))
            joint = np.exp(getattr(couplings, coupling)(logs, taken))
        for world in range(worlds):
            found = np.bincount(taken[:, world], joint)
            np.testing.assert_allclose(
                found, p[world], rtol=1e-3 if coupling == "ordered" else 1e-8
            )
        if p[p > 0].min() > 1e-3:
            for row in rng.choice(len(taken), 8):
                volume = networks.chance(coupling, tuple(map(tuple, p)), tuple(taken[row]))
                assert joint[row] == pytest.approx(volume, abs=1e-9)


WRITERS = {
    "argmax": lambda p, u: jnp.argmax(jnp.log(p) + u),
    "tempered argmax": lambda p, u: jnp.argmax(jnp.log(p) / 2 - jnp.log(-jnp.log(u)) / 2),
    "comparisons": lambda p, u: (u > jnp.cumsum(p)[:-1]).sum(),
    "searchsorted": lambda p, u: jnp.searchsorted(jnp.cumsum(p), u),
    "probit": lambda p, u: (
        (jax.scipy.special.ndtri(jnp.cumsum(p)[:-1].clip(0, 1)) - u < 0).sum() * 1.0
    ),
}


@pytest.mark.parametrize(
    "writer", ["argmax", "searchsorted", *long("tempered argmax", "comparisons", "probit")]
)
def test_tables_written_by_hand_are_eliminated_too(key, writer):
    coupling = "gumbel" if "argmax" in writer else "ordered"
    _, event, given, answer = networks.question(3, coupling)
    tables, noise, equations = networks.tables(np.random.default_rng(3), coupling), {}, {}

    def equation(p, u, *parents):
        return WRITERS[writer](jnp.asarray(p)[*(x.astype(int) for x in parents)], u)

    for name, table in tables.items():
        law = {"argmax": dist.Gumbel(), "probit": dist.Normal()}.get(writer, dist.Uniform())
        noise[f"u{name}"] = law.expand([len(table.labels)] * (coupling == "gumbel"))
        equations[name] = (
            [f"u{name}", *table.parents],
            functools.partial(equation, table.probabilities),
        )
    found = cfjax.probability(key, model := SCM(noise, equations), event, given)
    assert (found.method, found.caveats) == ("exact", ())
    assert found.value == pytest.approx(answer, rel=1e-6)
    assert_right(cfjax.probability(key, model, event, given, method="sequential"), answer, 0.2)


def test_an_argmax_of_other_noise_is_not_taken_for_gumbels(key):
    model = SCM({"u": dist.Normal().expand([2])}, {"a": lambda u: jnp.argmax(u + jnp.arange(2))})
    found = cfjax.probability(key, model, a == 1)
    assert found.method != "exact"
    assert_right(found, jax.scipy.stats.norm.cdf(0.5**0.5))


def test_more_noise_than_can_be_enumerated(key):
    noise = {f"u{t}": dist.Bernoulli(0.01) for t in range(40)}
    equations = {"x0": lambda u0: u0} | {
        f"x{t}": ((f"x{t - 1}", f"u{t}"), jnp.bitwise_xor) for t in range(1, 40)
    }
    found = cfjax.probability(key, SCM(noise, equations), Var("x39").do(x9=1) == 1, Var("x9") == 0)
    assert found.method == "exact"
    assert found.value == pytest.approx((1 + 0.98**30) / 2)


def test_evidence_beyond_a_floats_range(key):
    x, path = Var("x"), np.arange(1, 401) % 2
    found = cfjax.probability(key, chain(400, 0.99), x == path)
    assert found.log_value == pytest.approx(400 * np.log(0.01))


def test_a_sum_over_a_path(key):
    x, means = Var("x"), (1 - 0.8 ** np.arange(1, 31)) / 2
    assert cfjax.expectation(key, chain(30), x.sum()).value == pytest.approx(means.sum())
    assert cfjax.probability(key, chain(30), x.sum() < 1).value == pytest.approx(0.9**30)


def test_only_an_answer_that_rests_on_the_coupling_says_so(key, weather):
    assert not cfjax.probability(key, weather, c.do(a="wet") == "yes", a == "dry").caveats
    assert not cfjax.effects.ate(key, weather, "a", "c").caveats
    (caveat,) = cfjax.effects.pn(key, weather, "a", "c").caveats
    assert "gumbel coupling of b, c" in caveat


def test_a_list_of_evidence_gives_each_ones_answer(key, weather):
    givens = [a == "wet", None, (c == "yes") & (a == "dry"), (a == "dry") & (b == "high"), b == 1]
    found = cfjax.probability(key, weather, c.do(b="mid") == "no", givens)
    assert "impossible" in found.reason[3]
    for place in (0, 1, 2, 4):
        alone = cfjax.probability(key, weather, c.do(b="mid") == "no", givens[place])
        assert found.value[place] == pytest.approx(alone.value)


def test_traced_evidence_and_interventions(key, weather):
    def ask(forced, seen):
        return cfjax.probability(key, weather, c.do(a=forced) == 1, b == seen)

    forced, seen = np.array([0, 1, 1]), np.array([2, 0, 1])
    found = jax.jit(jax.vmap(ask))(forced, seen)
    assert set(found.method) == {"exact"}
    np.testing.assert_allclose(found.value, ask(forced, seen).value, rtol=1e-5)


def test_past_the_limit_it_samples_and_says_so(key, monkeypatch):
    model, event, given, answer = networks.question(1, "gumbel")
    monkeypatch.setattr(exact, "MOST_CELLS", 8)
    found = cfjax.probability(key, model, event, given)
    assert_right(found, answer)
    assert "sampled, since elimination takes" in found.caveats[0]
    with pytest.raises(ValueError, match=r"no exact answer.*the limit is 8"):
        cfjax.probability(key, model, event, given, method="exact")


def test_units_that_meet_the_evidence(key, weather):
    given = (c == "yes") & (a == "dry")
    seen, moved = (weather.sample(key, 4000, do, given) for do in ({}, {"a": "wet"}))
    assert (seen["c"] == 1).all()
    assert_mean(moved["b"], cfjax.expectation(key, weather, b.do(a="wet"), given).value)
    levels = cfjax.quantile(key, weather, b, [0.45, 0.46, 0.82, 0.83])
    assert (levels.value.tolist(), set(levels.method)) == ([0, 1, 1, 2], {"exact"})


def test_a_table_beside_continuous_variables(key):
    model = SCM({"u": dist.Normal()}, {"a": CPT([0, 1], [0.8, 0.2]), "b": lambda a, u: 2 * a + u})
    assert_right(cfjax.probability(key, model, a == 1, b == 1.0), 0.2)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (CPT([0, 1], [0.5, 0.6]), "add up to 1"),
        (CPT([0, 1], [0.5, 0.5], "a"), r"needs shape \(2, 2\)"),
        (CPT([0, 1], {"x": [0.5, 0.5]}, "a"), "has no row for"),
        (CPT([0, 1], [[1, 0]] * 2, "z"), "needs the levels of 'z'"),
        (CPT([0, 1], [np.nan, 1]), "add up to 1"),
    ],
)
def test_a_wrong_table_is_refused(table, cause):
    with pytest.raises(ValueError, match=cause):
        SCM({}, {"a": CPT(["x", "y"], [0.5, 0.5]), "b": table})


@pytest.mark.parametrize("method", ["exact", *long("sequential")])
def test_a_far_tail_that_compares_nan_is_a_cell_of_its_own(key, method):
    equations = {"a": CPT([0, 1], [0.5, 0.5]), "b": lambda a, u: jnp.log(5 + a + u) < 1.5}
    masses = special.ndtr(np.exp(1.5) - np.array([5, 6])) - special.ndtr([-5, -6])
    found = cfjax.expectation(key, SCM({"u": dist.Normal()}, equations), a, b == 1, method=method)
    assert_right(found, masses[1] / masses.sum())


def test_pandas_tables_go_by_their_labels(key):
    rows = pd.DataFrame({"a": [*"nnnnnyyy"], "b": [*"ppppqpqq"]})
    first = CPT(["y", "n"], rows["a"].value_counts(normalize=True))
    second = CPT(["q", "p"], pd.crosstab(rows["a"], rows["b"], normalize="index"), "a")
    found = cfjax.probability(key, SCM({}, {"a": first, "b": second}), (a == "y") & (b == "q"))
    assert found.value == pytest.approx(2 / 8)


def test_labels_in_another_order_are_refused(key):
    first, second = (CPT(x, [0.1, 0.9]) for x in (["no", "yes"], ["yes", "no"]))
    model = SCM({}, {"a": first, "b": second})
    for mistake, cause in [
        (lambda: model.replace({"a": second}), "in that order"),
        (lambda: cfjax.probability(key, model, a == b), "in one order"),
        (lambda: cfjax.probability(key, model, b.do(b=a) == "no"), "in one order"),
        (lambda: cfjax.effects.ate(key, model, "b", "a"), "wrong way round"),
        (lambda: cfjax.Process(1, {}, {"x": first}, SCM({}, {"last_x": second})), "in that order"),
    ]:
        with pytest.raises(ValueError, match=cause):
            mistake()


def test_replacing_a_table_keeps_the_other_tables_units(key):
    model = SCM({}, dict.fromkeys("ab", CPT(range(3), [0.2, 0.3, 0.5])))
    other = model.replace({"a": lambda u: 1 * (u > 0)}, {"u": dist.Normal()})
    np.testing.assert_array_equal(*(x.sample(key, 50)["b"] for x in (model, other)))
