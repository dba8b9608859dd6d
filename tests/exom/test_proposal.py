"""Our proposal, fitted once to a model that has a little of everything."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

import cfjax
from cfjax import SCM, Var, exom
from cfjax.inference.statistics import reasons
from cfjax.nn import Training
from cfjax.scm import Box
from experiments._baselines import reference
from experiments._common.resources import compilations
from experiments._studies import proposals
from tests.helpers import assert_right

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("unoptimised")]

a, x, y, s = map(Var, "axys")
Φ = stats.norm.cdf


def make(chance=0.3):
    noise = {"ua": dist.Bernoulli(chance), "ux": dist.Uniform(-1, 2), "uy": dist.Normal()}
    equations = {
        "a": lambda ua: ua,
        "x": lambda ux: ux**2,  # not monotone
        "y": lambda a, x, ux, uy, slope: slope * a + x + ux + uy,  # confounded with x
        "s": lambda x, y: jnp.stack([x + y, x - y]),  # with no noise of its own
    }
    return SCM(noise, equations, {"a": ["no", "yes"]}, {"slope": 1.0})


MODEL = make()


@pytest.fixture(scope="module")
def proposal():
    training = Training(epochs=2, steps_per_epoch=100, batch_size=64, learning_rate=5e-3, clip=1.0)
    return cfjax.fit_proposal(jax.random.key(0), MODEL, worlds=2, training=training)


@pytest.fixture
def ask(key, proposal):
    def ask(*query, key=key, **options):
        options = {"proposal": proposal, "num_samples": 1000} | options
        return cfjax.probability(key, MODEL, *query, **options)

    return ask


def over_ux(function, *pieces):
    return sum(integrate.quad(function, *piece)[0] for piece in pieces or [(-1, 2)]) / 3


def test_boxes_of_every_shape_are_right(ask):
    def pinned(u):
        """Two worlds leave x a thin interval, around each of two roots."""
        low, high = max(0.99 - u * u, 0.49), min(1.01 - u * u, 0.51)
        return max(Φ(high - u) - Φ(low - u), 0)

    roots = np.sqrt([0.48, 0.52])
    cases = [
        (x.near(0.25, 0.01), 2 * (0.26**0.5 - 0.24**0.5) / 3),
        ((a == "yes") & (x > 1) & (y < 3), 0.3 * over_ux(lambda u: Φ(2 - u * u - u), (1, 2))),
        ((a < 1) & (y.do(x=0) > 4), 0.7 * over_ux(lambda u: Φ(u - 4))),
        (s[0].do(y=1).between(1.04, 1.09), 2 * 0.1 / 3),
        (s[1].do(a="no").near(0, 0.01), over_ux(lambda u: Φ(0.01 - u) - Φ(-0.01 - u))),
        (
            y.do(a=0).near(1, 0.01) & y.do(a=0, x=0).near(0.5, 0.01),
            over_ux(pinned, roots, -roots[::-1]),
        ),
    ]
    events, exact = zip(*cases, strict=True)
    estimate = ask(events)
    assert_right(estimate, exact, within=0.1)
    assert set(estimate.method) == {"learned"}
    assert estimate.ess.min() > 300
    assert not estimate.caveats


def test_intervals_cover_rejection_sampling_on_random_events(key, ask):
    boxes = jax.device_get(exom.sample_boxes(key, MODEL, exom.Bernoulli(2), 64, 0.5))
    events = [proposals.as_event(MODEL, Box(*row)) for row in zip(*boxes, strict=True)]
    # Lists this short run the code that is compiled already.
    parts = [ask(events[i : i + 16], key=jax.random.key(2 + i)) for i in range(0, 64, 16)]
    value, stderr = np.hstack([(part.value, part.stderr) for part in parts])
    plain = reference.rejection(jax.random.key(1), MODEL, boxes, 400_000)
    common = (plain.ess > 100) & (plain.value < 0.999)
    scores = (value - plain.value)[common] / np.hypot(stderr, plain.stderr)[common]
    assert len(scores) > 50
    assert abs(scores).max() < 4
    assert stats.binomtest(int(sum(abs(scores) < 1.96)), len(scores), 0.95).pvalue > 0.01


def test_new_shapes_and_an_equal_model_compile_nothing(key, proposal, ask):
    ask([x > 1, y > 1])
    MODEL.with_params(slope=2)  # its check was compiled on import, and may have left the pool
    with compilations() as compiled:
        assert ask([(y.do(a=1) > [0, 1]) & (x < 1), s[0].do(x=2) < 0]).value.shape == (2, 2)
        equal = MODEL.with_params(slope=1)
        cfjax.probability(key, equal, [x > 1, y > 1], proposal=proposal, num_samples=1000)
    assert not compiled


def test_traced_params_are_answered_without_it(key, proposal):
    def ask(slope, **options):
        model = MODEL.with_params(slope=slope)
        return cfjax.probability(key, model, a == "yes", proposal=proposal, **options)

    assert "a traced model" in jax.eval_shape(ask, 2.0).caveats[0]
    with pytest.raises(ValueError, match="cannot answer a query with a traced model"):
        jax.eval_shape(functools.partial(ask, method="learned"), 2.0)


def test_evidence_is_drawn_from_the_proposal(key, proposal, ask):
    given = x.near([0.25, 0.25], 1e-3)
    tails = np.array([1, 4.0])  # the second is rare, and gets draws of its own
    estimate = ask(y.do(a=0, x=0) > tails, given)
    assert_right(estimate, (Φ(0.5 - tails) + Φ(-0.5 - tails)) / 2, within=0.25)
    assert set(estimate.method) == {"learned"}


def test_other_queries_fall_back_and_say_so(ask):
    estimate = ask([(a == 0) | (a == 1), a + 0 > 0, a == "yes", a == "no"])
    assert_right(estimate, [1, 0.3, 0.3, 0.7])
    assert estimate.method.tolist() == ["exact", "exact", "learned", "learned"]
    assert [caveat.split(" with ")[1][:12] for caveat in estimate.caveats] == [
        "a union or !",
        "a comparison",
    ]
    assert "1 of 4 queries" in repr(estimate)


def test_an_unfamiliar_event_falls_back_or_is_flagged(ask):
    events = [y.do(a=0, x=50) > 50, y > 0]
    assert ask(events, method="learned").reason.tolist() == [reasons.text(reasons.UNFAMILIAR), ""]
    estimate = ask(events, num_samples=10_000)
    assert_right(estimate[0], over_ux(Φ))
    assert estimate.method.tolist() == ["rejection", "learned"]
    assert "unlike those in its training" in estimate.caveats[0]


@pytest.mark.parametrize(
    ("event", "given", "message"),
    [
        (y.do(a=0) > y, None, "not of one variable with a number"),
        ((y > 0) & (y.do(a=0) > 0) & (y.do(a=1) > 0), None, "more than the proposal's 2 worlds"),
        (y.do(x=x.do(a=1)) > 0, None, "not a number"),
        (y > 0, x == 1, "== on a continuous quantity"),
        (a != 1, None, "union or !="),
    ],
)
def test_the_learned_method_refuses_what_is_no_box(ask, event, given, message):
    with pytest.raises(ValueError, match=message):
        ask(event, given, method="learned")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (MODEL.with_params(slope=1.1), "the equation for 'y' differs"),
        (make(chance=0.31), "the law of 'ua' differs"),
        (SCM({"u": dist.Normal()}, {"x": lambda u: u}), r"This one is x\(u\)"),
    ],
)
def test_another_model_is_refused(key, proposal, model, message):
    with pytest.raises(ValueError, match=f"fitted to another model.*{message}"):
        cfjax.probability(key, model, x > 0, proposal=proposal)


def test_a_saved_proposal_gives_the_same_answers(key, proposal, ask, tmp_path):
    cfjax.save(proposal, tmp_path / "proposal")
    loaded, events = cfjax.load(tmp_path / "proposal"), [y.near(1, 0.01), y.do(x=1) > 2]
    loaded.check(make())
    chex.assert_trees_all_equal(loaded, proposal)
    np.testing.assert_array_equal(ask(events, proposal=loaded).value, ask(events).value)


def test_bad_arguments_are_refused(key, ask):
    with pytest.raises(ValueError, match="with a proposal, method must be one of auto, learned"):
        ask(x > 0, method="exact")
    with pytest.raises(ValueError, match="needs proposal="):
        ask(x > 0, method="learned", proposal=None)
    with pytest.raises(TypeError, match=r"must come from cfjax.fit_proposal"):
        ask(x > 0, proposal="file.safetensors")
    for name, value in (("worlds", 0), ("tolerance", 0), ("tolerance", np.nan)):
        with pytest.raises(ValueError, match=f"{name} must be"):
            cfjax.fit_proposal(key, MODEL, **{name: value})
    with pytest.raises(TypeError, match=r"training must be a cfjax.nn.Training; got 500"):
        cfjax.fit_proposal(key, MODEL, training=500)
    with pytest.raises(TypeError, match="process must be like"):
        exom.fit_published(key, MODEL, 3)
    with pytest.raises(ValueError, match="tolerance must be"):
        exom.sample_boxes(key, MODEL, exom.Bernoulli(2), 8, -1.0)
    with pytest.raises(ValueError, match="no noise that a proposal can steer"):
        cfjax.fit_proposal(key, SCM({}, {"x": lambda: 1.0}))
