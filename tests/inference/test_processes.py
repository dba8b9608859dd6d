import itertools
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import cfjax
from cfjax import SCM, Process, Var
from cfjax.inference import budget
from experiments._problems import processes
from tests.helpers import assert_mean, assert_right, long

x, y = Var("x"), Var("y")
NORMALS = {"u": dist.Normal(), "v": dist.Normal()}


def ask(key, question, **options):
    answer = (
        cfjax.probability if isinstance(question.target, cfjax.scm.Event) else cfjax.expectation
    )
    return answer(key, *question[:3], **options)


def walk(steps, reading=lambda x: x, **noise):
    return Process(
        steps, NORMALS | noise, {"x": lambda last_x, u: last_x + u, "y": reading}, {"last_x": 0.0}
    )


@pytest.mark.parametrize("linear", [True, *long(False)])
def test_a_hidden_state_matches_the_kalman_smoother(key, linear):
    question = processes.hidden_state(0, 100 if linear else 20, linear)
    found = ask(key, question)
    assert_right(found, question.answer)
    assert found.method == "sequential"
    assert found.stderr < 0.02 * question.deviation


def test_counts_bound_their_noise(key):
    question = processes.outbreak(1, steps=10)
    assert_right(ask(key, question, num_samples=16_000), question.answer)


@pytest.mark.parametrize("method", ["exact", "sequential"])
def test_another_policy_for_an_observed_path(key, method):
    question = processes.decisions(0, steps=10, states=4)
    assert_right(ask(key, question, method=method), question.answer)


@pytest.mark.long
def test_an_epidemic_agrees_with_rejection(key):
    model, *_ = processes.epidemic(0, steps=10, people=60)
    units, earlier = model.sample(key, 100_000), np.where(np.arange(10) < 2, 0.45, 0.15)
    others, cases = model.sample(key, 100_000, {"contacts": earlier}), Var("cases")
    kept = (units["cases"][:, 1] == 7) & (units["cases"][:, 4] == 2)
    totals = np.asarray(others["cases"].sum(axis=1)[kept])
    total, given = cases.do(contacts=earlier).sum(), (cases[1] == 7) & (cases[4] == 2)
    found = cfjax.expectation(key, model, total, given, num_samples=10_000)
    assert abs(found.value - totals.mean()) < 4 * np.hypot(found.stderr, stats.sem(totals))


@pytest.mark.parametrize("both_sides", [False, *long(True)])
def test_a_rare_end_of_a_path(key, both_sides):
    question = processes.far_walk(1, both_sides=both_sides)
    assert_right(ask(key, question), question.answer, within=0.2)


@pytest.mark.long
def test_a_tilt_does_not_lose_the_smaller_tail(key):
    event = (x[-1] > 4.5 * 40**0.5) | (x[-1] < -4.8 * 40**0.5)
    assert_right(cfjax.probability(key, walk(40), event), special.ndtr([-4.5, -4.8]).sum(), 0.2)


def test_an_event_at_every_step(key):
    assert_right(cfjax.probability(key, walk(40), x > 0), special.comb(80, 40) / 4.0**40)
    independent = Process(40, NORMALS, {"x": lambda u: u})
    assert_right(cfjax.probability(key, independent, x > 1), special.ndtr(-1) ** 40)


# Each is a reading of a standard normal x, the law of its noise, what was seen, and its likelihood.
READINGS = {
    "censored": (
        lambda x, v: jnp.maximum(x + v, 0),
        dist.Normal(),
        0.0,
        lambda x: special.ndtr(-x),
    ),
    "scaled": (
        lambda x, v: jnp.exp(x) * v,
        dist.Normal(),
        2.0,
        lambda x: stats.norm.pdf(2, 0, np.exp(x)),
    ),
    "rounded": (
        lambda x, v: jnp.round(x + v),
        dist.Uniform(-1, 1),
        1.0,
        lambda x: (np.minimum(1.5, x + 1) - np.maximum(0.5, x - 1)).clip(0),
    ),
    "heavy": (lambda x, v: x + v, dist.StudentT(3), 2.0, lambda x: stats.t.pdf(2 - x, 3)),
    "squared": (
        lambda x, v: (x + v + 1) ** 2,
        dist.Normal(),
        1.0,
        lambda x: stats.norm.pdf(x) + stats.norm.pdf(x + 2),
    ),
    "counted": (
        lambda x, v: jnp.floor(4 * x) + v,
        dist.Poisson(100.0),
        125,
        lambda x: stats.poisson.pmf(125 - np.floor(4 * x), 100),
    ),
    "flagged": (
        lambda x, v: jnp.where(v < jax.nn.sigmoid(x), 1, 0),
        dist.Uniform(),
        1,
        special.expit,
    ),
    "paired": (
        lambda x, v: x + v,
        dist.MultivariateNormal(np.zeros(2), np.eye(2) + 1),
        np.ones(2),
        lambda x: stats.norm.pdf(x, 1, 1.5**0.5),
    ),
    "bent pair": (
        lambda x, v: jnp.sin(x) + v,
        dist.MultivariateNormal(np.zeros(2), np.eye(2) + 1),
        np.ones(2),
        lambda x: stats.norm.pdf(np.sin(x), 1, 1.5**0.5),
    ),
    "regions": (
        lambda x, v: cfjax.scm.poisson(v, jnp.exp(x) * jnp.array([1, 2])),
        dist.Normal().expand([2]),
        np.array([0, 5]),
        lambda x: np.exp(5 * x - 3 * np.exp(x)),
    ),
    "searched": (
        lambda x, v: jax.lax.while_loop(lambda k: k < x + v, lambda k: k + 1, 0),
        dist.Uniform(0, 4),
        3,
        lambda x: (np.minimum(3, x + 4) - np.maximum(2, x)).clip(0),
    ),
}


@pytest.mark.parametrize("kind", ["censored", "scaled", *long(*list(READINGS)[2:])])
def test_each_kind_of_reading_is_met_exactly(key, kind):
    reading, law, seen, likelihood = READINGS[kind]
    model = Process(6, {"u": dist.Normal(), "v": law}, {"x": lambda u: u, "y": reading})
    grid = np.linspace(-8, 8, 160_000)
    weights = stats.norm.pdf(grid) * likelihood(grid)
    given = y == np.broadcast_to(seen, (6, *np.shape(seen)))
    found = cfjax.expectation(key, model, x.sum(), given, method="sequential", num_samples=50_000)
    assert_right(found, 6 * (weights @ grid) / weights.sum())


def test_evidence_that_no_one_noise_solves_is_refused(key):
    model = Process(3, NORMALS, {"x": lambda u: u, "y": lambda x, v: jnp.maximum(x, v)})
    with pytest.raises(ValueError, match="no one noise solves"):
        cfjax.expectation(key, model, x[0], y == 1.0, method="sequential")


@pytest.mark.long
def test_observations_that_follow_from_others(key):
    model = walk(8, lambda x: 0.1 * x)
    seen = model.sample(key, 1)
    given = (x == seen["x"][0]) & (y == seen["y"][0])
    found = cfjax.expectation(key, model, x[-1].do(**{"x[0]": 0.0}), given)
    assert_right(found, seen["x"][0, -1] - seen["x"][0, 0])


def test_a_process_that_is_written_out(key):
    noise = {f"{name}{t}": dist.Normal() for name in "uv" for t in range(60)}
    equations = {"x-1": lambda: 0.0}
    for t in range(60):
        equations[f"x{t}"] = (f"x{t - 1}", f"u{t}"), lambda x, u, t=t: x + u + t / 10
        equations[f"y{t}"] = (f"x{t}", f"v{t}"), lambda x, v: x + v
    found = cfjax.expectation(key, SCM(noise, equations), Var("x29"), Var("y59") == 177 + 61)
    assert_right(found, 43.5 + 30)


def test_nan_and_impossible_evidence_name_their_cause(key):
    with pytest.raises(ValueError, match=r"'y\[39\]' gave NaN"):
        cfjax.expectation(key, walk(40, lambda x: jnp.log(x)), y[-1])
    with pytest.raises(ValueError, match="impossible"):
        cfjax.expectation(key, walk(2, lambda x: abs(x) + 1), x[0], (x[1] == 2) & (y[1] == 1))


@pytest.mark.long
def test_values_too_rare_to_be_drawn_are_flagged(key):
    model = walk(40, lambda x, v: x + 1e9 * (v > 5.5))
    assert "too rare" in cfjax.expectation(key, model, y[-1]).reason


@pytest.mark.parametrize("steps", [1, 40])
def test_a_budget_ends_a_query_with_a_flag_and_it_shows_progress(key, steps, monkeypatch, capsys):
    monkeypatch.setattr(budget, "_QUIET", 0)
    monkeypatch.setattr(budget, "left", itertools.count(6, -1).__next__)
    found = cfjax.probability(key, walk(steps), x[-1] > 0, num_samples=10**10, max_seconds=60)
    assert "time ran out" in found.reason
    assert abs(found.value - 0.5) < 4 * found.stderr < 0.02
    assert "Answering (stops at 60 s)" in capsys.readouterr().err


def test_the_scan_draws_the_units_of_the_unrolled_model(key):
    start = SCM({"w": dist.Normal()}, {"drift": lambda w: w, "last_x": lambda drift: 2 * drift})
    step = {"x": lambda last_x, drift, step, u: last_x + drift * step + u, "y": lambda x, v: x * v}
    model, forced = Process(5, NORMALS, step, start), {"x[2]": 1.0}
    units = model.sample(key, 7, forced)
    plain = jax.vmap(lambda noise: model.solve(noise, forced))(model.sample_noise(key, (7,)))
    np.testing.assert_allclose(units["y"].T, [plain[f"y[{t}]"] for t in range(5)], rtol=1e-5)
    sizes = [len(str(jax.make_jaxpr(lambda k, n=n: walk(n).sample(k, 2))(key))) for n in (10, 90)]
    assert sizes[1] < 1.2 * sizes[0]


def test_a_process_is_replaced_and_pickled(key):
    model = walk(4).replace({"x": (("last_x", "u"), operator.sub), "y": ("x", operator.neg)})
    again = pickle.loads(pickle.dumps(model))
    np.testing.assert_allclose(again.sample(key, 9)["y"], walk(4).sample(key, 9)["y"])


@pytest.mark.parametrize(
    ("initial", "cause"),
    [
        ({}, "needs a value"),
        ({"last_x": 0.0, "last_z": 0.0}, "last_z"),
        ({"last_x": np.zeros(2), "x": 1}, "both in a step"),
    ],
)
def test_a_wrong_start_is_refused(initial, cause):
    with pytest.raises(ValueError, match=cause):
        Process(3, NORMALS, {"x": lambda last_x, u: last_x + u}, initial)


def test_units_and_quantiles_given_a_path(key):
    model, given = walk(20, lambda x, v: x + v), y[-1] == 21.0
    assert_mean(model.sample(key, 4000, {"x[9]": x[9] + 1}, given)["x"][:, -1], 21)
    found = cfjax.quantile(key, model, x[-1], [0.1, 0.99], given)
    assert_right(found, stats.norm.ppf([0.1, 0.99], 20, (20 / 21) ** 0.5))


def ricker(last_x, harvest, u):
    return last_x + 3.8 - jnp.exp(last_x) - harvest + 0.3 * u


def test_a_chaotic_past_stays_as_it_was_and_a_chaotic_future_is_flagged(key):
    equations, steps = {"harvest": lambda: 0.0, "x": ricker}, np.arange(150)
    model = Process(150, NORMALS, equations, {"last_x": 0.5})
    path = model.sample(key, 1)["x"][0] + 1e-3  # which no noise gives to the last bit
    late, early = (
        cfjax.expectation(key, model, x[-1].do(harvest=0.5 * (steps == t)), x == path)
        for t in (149, 0)
    )
    assert_right(late, path[-1] - 0.5)
    assert "chaotic" in early.reason
    units = model.sample(key, 2, {"x[-1]": x[-1] + 1, "harvest": 0.0}, x == path)
    np.testing.assert_allclose(units["x"], [path + (steps == 149)] * 2, atol=1e-6)


def test_events_count_at_each_step(key):
    coin = Process(5, {}, {"x": cfjax.CPT(["tails", "heads"], [0.75, 0.25])})
    heads, never = x == "heads", (x != "heads").all()
    found = cfjax.expectation(key, coin, [heads.sum(), never, ~heads.any(), heads[2], heads])
    np.testing.assert_allclose(found.value, [1.25, 0.75**5, 0.75**5, 0.25, 0.25**5])
    with pytest.raises(ValueError, match="every step or some step"):
        cfjax.probability(key, coin, x != "heads")


def test_a_count_does_not_hide_nan(key):
    model = Process(2, NORMALS, {"x": lambda u, step: cfjax.scm.poisson(u, step / step)})
    with pytest.raises(ValueError, match="gave NaN"):
        model.sample(key, 2)
    with pytest.raises(ValueError, match="parameter that is NaN"):
        cfjax.expectation(key, model, x[0], x[1] == 1)


def test_a_scan_does_not_hide_a_missing_row(key):
    equations = {"x": lambda: 0, "k": lambda x: x, "y": cfjax.CPT([0, 1], np.eye(2), "k")}
    with pytest.raises(ValueError, match="'k' takes the value 2"):
        Process(3, {}, equations, domains={"k": [0, 1]}).sample(key, 2, {"x": 2})


@pytest.mark.long
def test_a_reading_at_its_noises_bound_keeps_its_density(key):
    model = walk(1, lambda x, v: jnp.exp(x) * v, v=dist.Exponential())
    assert_right(cfjax.expectation(key, model, x[0], y == 0), -1)
