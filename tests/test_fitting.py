import json
import math
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mpc_approx
from mpc_approx import Piecewise, Policy, UsageError, derivation
from mpc_approx.fits import catalogue

FIXTURES = Path(__file__).with_name("fixtures")


def mish(x):
    return x * np.tanh(np.log1p(np.exp(x)))


@pytest.mark.parametrize(
    ("fn", "domain", "options"),
    [
        (mish, (-8, 8), {}),
        (np.sin, (-10, 10), {}),
        (np.log, (0.01, 100), {}),
        (np.exp, (-2, 9), {"relative": True}),
        (lambda x: np.where(x > 0, x, np.expm1(x)), (-10, 10), {"minimize": "messages"}),
        (np.floor, (0, 4.5), {}),
        (np.tanh, (-9, 9), {"ring_bits": 128, "max_error": 1e-5}),
    ],
    ids=["mish", "sin", "log", "exp", "elu", "floor", "wide ring"],
)
def test_bound_and_predicted_bytes_hold_on_spu(spu, other_spu, fn, domain, options):
    options = {"max_error": 1e-3} | options
    fit, x = mpc_approx.fit(fn, domain=domain, **options), np.linspace(*domain, 5000, dtype=np.float32)
    parties = other_spu("aby3", 128) if "ring_bits" in options else spu
    exact = fn(x.astype(np.float64))
    errors = np.abs(parties(fit, x) - exact) / (np.abs(exact) if "relative" in options else 1)
    assert errors.max() <= fit.max_error <= options["max_error"]
    assert parties.cost.bytes / x.size == pytest.approx(fit.cost.bytes, rel=0.02)


def test_outside_the_domain_it_follows_tails_or_holds_the_edge(spu):
    x = np.array([-(2**25), -5000, 5000, 2**25], np.float32)
    np.testing.assert_allclose(spu(mpc_approx.fit(mish, domain=(-12, 12), max_error=1e-2), x), x.clip(0))
    np.testing.assert_allclose(
        spu(mpc_approx.fit(np.sin, domain=(-1, 2), max_error=1e-3), x), np.sin(x.clip(-1, 2)), atol=1e-5
    )


def test_symmetry_objectives_and_samples(random):
    def fit(fn=np.tanh, **options):
        return mpc_approx.fit(fn, domain=(-math.inf, math.inf), max_error=5e-3, **options)

    assert (fit().symmetry, fit(lambda x: np.logaddexp(x, 0)).symmetry) == ("odd", "even")
    assert fit(minimize="messages").cost.messages < fit().cost.messages
    assert fit(minimize="wan", elements=10).cost.bytes > fit(minimize="wan", elements=10**8).cost.bytes
    samples = random.normal(0.5, 0.1, 1000).astype(np.float32)
    plain, weighted = (np.abs(each(samples) - np.tanh(samples)).mean() for each in (fit(), fit(samples=samples)))
    assert weighted < plain / 3


@settings(max_examples=8)
@given(st.floats(0.2, 3), st.floats(-2, 2), st.sampled_from([1e-2, 1e-3]))
def test_any_smooth_function_meets_its_budget(width, shift, budget):
    def fn(x):
        return np.exp(-(((x - shift) / width) ** 2)) + np.arctan(x)

    x = np.linspace(-5, 5, 999, dtype=np.float32)
    assert np.abs(mpc_approx.fit(fn, domain=(-5, 5), max_error=budget)(x) - fn(x)).max() <= budget


@pytest.mark.parametrize(
    ("fn", "slope", "domain"),
    [(np.sin, np.cos, (-4, 4)), (np.exp, np.exp, (-8, 8)), (np.log, np.reciprocal, (0.5, 50))],
)
def test_gradient_file_and_export(tmp_path, spu, fn, slope, domain):
    fit = mpc_approx.fit(fn, domain=domain, max_error=1e-3, relative=True, floor=1)
    x = np.linspace(*domain, 50, dtype=np.float32)[1:-1]
    np.testing.assert_allclose(jax.vmap(jax.grad(fit))(x), slope(x), atol=0.03, rtol=0.03)
    fit.save(tmp_path / "fit.json")
    assert Piecewise.load(tmp_path / "fit.json") == fit
    source, module = fit.export("f"), {}
    exec(source, module)
    assert "import mpc_approx" not in source
    np.testing.assert_allclose(module["f"](x * 3), fit(x * 3), atol=1e-5, rtol=1e-4)
    np.testing.assert_allclose(spu(module["f"], x), fn(x), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (np.tanh, {"domain": (1, -1)}, r"Did you mean \(-1, 1\)"),
        (np.tan, {"domain": (0, 2)}, r"pole .* near x = 1.57.* such as \(0, 1.5"),
        (np.log, {"domain": (-1, 1)}, "NaN near"),
        (np.sin, {"max_error": 1e-9}, r"max_error=\S+ can be had"),
        (np.sin, {"relative": True}, "Set floor"),
        (np.sin, {"minimize": "joules"}, "Choose from: bytes"),
        (np.sin, {"samples": [np.nan]}, "NaN"),
        (lambda x: x[:3], {}, "same shape"),
    ],
)
def test_what_cannot_be_had(fn, options, message):
    with pytest.raises(UsageError, match=message):
        mpc_approx.fit(fn, **{"domain": (-1, 1), "max_error": 1e-3} | options)


def test_shipped_coefficients_are_what_the_fitter_derives():
    recipes = derivation.recipes()
    assert recipes.keys() == json.loads(catalogue.PATH.read_text()).keys()
    for key, derive in recipes.items():
        shipped, derived = catalogue.entry(key), derive()
        assert derived.cost == shipped.cost, key
        x = np.linspace(shipped.breaks[0], shipped.breaks[-1], 200, endpoint=False)
        reals = mpc_approx.fixed_point.Reals(np.float64, np)
        a, b = (reals.store(each.circuit(reals.load(x)), np.float64) for each in (shipped, derived))
        np.testing.assert_allclose(a, b, atol=shipped.max_error / 10, rtol=shipped.max_error / 10, err_msg=key)


@pytest.mark.parametrize(("kind", "name"), [(Piecewise, "fit-v1.json"), (Policy, "policy-v1.json")])
def test_version_1_files_load_whole(kind, name):
    def contains(whole, part):
        if isinstance(part, dict):
            return all(contains(whole[key], value) for key, value in part.items() if key != "version")
        return len(whole) == len(part) and all(map(contains, whole, part)) if isinstance(part, list) else whole == part

    loaded = kind.load(FIXTURES / name)
    assert contains(json.loads(loaded.to_json()), json.loads((FIXTURES / name).read_text()))
    fit, x = (
        loaded if kind is Piecewise else loaded.rule_for("mish", "").choice,
        np.linspace(-8, 8, 99, dtype=np.float32),
    )
    np.testing.assert_allclose(fit(x), mish(x), atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "Invalid JSON"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version"),
        (lambda text: text.replace('"squarings": 0', '"squarings": 99'), "squarings"),
        (lambda text: text.replace('"symmetry"', '"simmetry"'), "simmetry"),
        (lambda text: "[" * 100_000, "Invalid JSON"),
    ],
)
def test_damaged_files(tmp_path, change, message):
    (tmp_path / "fit.json").write_text(change((FIXTURES / "fit-v1.json").read_text()))
    with pytest.raises(UsageError, match=message):
        Piecewise.load(tmp_path / "fit.json")
