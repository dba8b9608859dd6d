import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from cfjax import datasets, fairness
from cfjax.generators.operations import assemble
from tests.helpers import assert_mean

pytestmark = pytest.mark.usefixtures("unoptimised")


def oracle(worlds, a, latent):
    return assemble(worlds[jnp.arange(len(a)), a], a, latent, worlds[:, None])


def in_each_group(fair, worlds, latent):
    groups = [jnp.full(len(worlds), group) for group in range(worlds.shape[1])]
    return jnp.stack([fair(oracle(worlds, a, latent)) for a in groups], axis=1)


@pytest.mark.long
@pytest.mark.parametrize(("form", "effect", "price"), [("linear", 1, 1.21), ("cubic", 4, 10.03)])
def test_exact_pcf_has_the_derived_error(key, form, effect, price):
    toy, best = datasets.toy(key, form, rows=1_000_000), datasets.toy_predictor(form)
    fair = fairness.pcf(best, [0.3, 0.7])
    unfair = jnp.stack([best(toy.worlds[:, group], group) for group in (0, 1)], axis=1)
    for metric, exact in [
        (fairness.error(best(toy.x, toy.a), toy.y), 1),
        (fairness.total_effect(unfair, toy.a), effect),
        (fairness.error(fair(oracle(toy.worlds, toy.a, toy.latent)), toy.y), price**0.5),
    ]:
        assert abs(metric.value - exact) < 4 * metric.stderr + 1e-5
        assert metric.stderr < 0.003 * exact
    assert fairness.total_effect(in_each_group(fair, toy.worlds, toy.latent), toy.a).value == 0


@pytest.mark.long
@pytest.mark.parametrize("form", ["linear", "cubic"])
def test_the_toy_classifier_is_calibrated(key, form):
    toy = datasets.toy(key, form, "classification")
    p = datasets.toy_predictor(form, "classification")(toy.x, toy.a)
    assert_mean((toy.y - p)[:, None] * jnp.column_stack([p, 1 - p, toy.a]), 0)


def three_groups(seed, rows=300):
    rng = np.random.default_rng(seed)
    latent = jnp.asarray(rng.normal(size=(rows, 2)))
    worlds = jnp.tanh(jnp.einsum("ni,gij->ngj", latent, rng.normal(size=(3, 2, 2))))
    a = jnp.asarray(rng.choice(3, rows, p=[0.5, 0.3, 0.2]))
    return worlds, a, latent, worlds[jnp.arange(rows), a, 0] + a + latent[:, 0]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", [fairness.cfe, fairness.cfr, fairness.pcf_crm])
def test_true_counterfactuals_make_a_method_fair(key, method, seed):
    worlds, a, latent, y = three_groups(seed)
    fair = method(key, fairness.Ridge(), oracle(worlds, a, latent), y)
    predictions = in_each_group(fair, worlds, latent)
    assert fairness.total_effect(predictions, a).value < 1e-6
    assert fairness.error(predictions[:, 0], y).value < 0.95 * y.std()


def test_pcf_weighs_groups_averages_draws_and_takes_vectors():
    worlds = jnp.array([[[[1.0], [2.0]], [[1.0], [4.0]]]])
    rows = assemble(worlds[:, 0, 0], jnp.array([0]), jnp.zeros((1, 0)), worlds)
    fair = fairness.pcf(lambda x, a: jnp.column_stack([x**2, a]), [0.25, 0.75])
    np.testing.assert_allclose(fair(rows), [[0.25 * 1 + 0.75 * 10, 0.75]])


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_cda_adds_a_share_of_rows_in_every_other_group(key, share):
    worlds, a, latent, _ = three_groups(0)
    seen = {}

    class Spy:
        def fit(self, key, inputs, y):
            seen.update(inputs=np.asarray(inputs), person=np.asarray(y))

    fairness.cda(key, Spy(), oracle(worlds, a, latent), jnp.arange(300), share=share)
    groups = (seen["inputs"][:, 2:] @ [1, 2]).astype(int)
    assert len(set(zip(seen["person"], groups, strict=True))) == len(groups) == 300 + 600 * share
    np.testing.assert_array_equal(seen["inputs"][:, :2], worlds[seen["person"], groups])


def test_mixing_is_linear():
    np.testing.assert_allclose(fairness.mix(jnp.array([1.0]), jnp.array([3.0]), 0.25), [2.5])


def test_metrics_by_hand():
    predictions = jnp.array([[0.0, 1, 3], [0, 2, 2], [5, 1, 1], [1, 1, 1]])
    a = jnp.array([0, 0, 1, 1])
    effects = [fairness.total_effect(predictions, a, group).value for group in (None, 0, 1)]
    assert effects == [1.5, 2, 1]
    assert fairness.total_effect(predictions, a).stderr == pytest.approx(0.5)
    probabilities = jnp.array([0.2, 0.6, 0.7, 0.9])
    assert fairness.error(probabilities, a, "classification").value == 0.25
    assert jnp.isnan(jax.jit(fairness.error, static_argnums=2)(a * jnp.nan, a, "classification")[0])


@pytest.mark.long
def test_the_rmses_interval_covers(key):
    errors = 2 * jax.random.normal(key, (2000, 1000))
    metric = jax.vmap(fairness.error, (0, None))(errors, jnp.zeros(1000))
    assert_mean(jnp.abs(metric.value - 2) < 1.96 * metric.stderr, 0.95)


def test_bad_arguments_are_refused(key):
    worlds, a, latent, y = three_groups(0)
    rows, model = oracle(worlds, a, latent), fairness.dummy(y)
    for call, message in [
        (lambda: fairness.pcf(model, [0.5, 0.6]), "sum to 1"),
        (lambda: fairness.pcf(model, [0.5, 0.5])(rows), "expected 3 weights"),
        (lambda: fairness.cda(key, fairness.Ridge(), rows, y, share=2), "between 0 and 1"),
        (
            lambda: fairness.pcf(lambda x, a: jnp.log(x[:, 0]), [0.5, 0.5, 0])(rows),
            "model's output",
        ),
        (lambda: fairness.error(y, 1 + a % 2, "classification"), "0 or 1; got 2"),
        (lambda: fairness.mix(y, y[:, None], 0.5), "one shape"),
        (lambda: fairness.mix(y, y, -0.1), "between 0 and 1"),
        (lambda: fairness.erm(key, fairness.Ridge(), rows.x, a, y), "got group 2"),
        (lambda: fairness.error(y[:, None], y), r"got \(300, 1\) and \(300,\)"),
        (lambda: fairness.total_effect(worlds[..., 0], a, 3), "at least 2 rows; got 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_numpy_and_pandas_give_the_same_numbers(key):
    worlds, a, latent, y = three_groups(0)
    rows = oracle(worlds, a, latent)
    frame, groups, labels = pd.DataFrame(np.asarray(rows.x)), pd.Series(a), pd.Series(y)
    model = fairness.erm(key, fairness.Ridge(), frame, groups, labels, num_groups=3)
    same = fairness.erm(key, fairness.Ridge(), rows.x, a, y, num_groups=3)
    predictions = np.asarray(model(frame, groups))
    assert fairness.error(predictions, labels) == fairness.error(same(rows.x, a), y)
    by_size = pd.Series({2: 0.7, 0: 0.2, 1: 0.1})
    assert (fairness.pcf(model, by_size)(rows) == fairness.pcf(model, [0.2, 0.1, 0.7])(rows)).all()
    assert fairness.total_effect(np.uint8([[1, 0], [1, 0]]), np.array([0, 1])).value == 1
