import json
import math
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mpc_approx
from mpc_approx import ApproximationWarning, Piecewise, Policy, UsageError, derivation
from mpc_approx.analysis.frontier import compare_fit
from mpc_approx.fits import catalogue, expressions, points
from mpc_approx.fits.functions import in_jax
from mpc_approx.reports.plots import plot_fit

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
@pytest.mark.filterwarnings("ignore:This fit holds from")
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
        (lambda x: np.maximum(x, 0) ** 2, {"domain": None}, r"such as \(-inf, 3[12]"),
        (np.sin, {"limits": (0, 1)}, "beyond the limits"),
        (([0, 1], [0, 1, 2]), {}, "equally long"),
        (([0, 0, 1], [0, 1, 1]), {}, "one y for each x"),
        (([2, 3], [0, 1]), {}, "points run from 2 to 3"),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_had(fn, options, message):
    with pytest.raises(UsageError, match=message):
        mpc_approx.fit(fn, **{"domain": (-1, 1), "max_error": 1e-3} | options)


@pytest.mark.slow
def test_shipped_coefficients_are_what_the_fitter_derives():
    derivations = derivation.derivations()
    assert derivations.keys() == json.loads(catalogue.PATH.read_text()).keys()
    for key, derive in derivations.items():
        shipped, derived = catalogue.entry(key), derive()
        assert derived.cost == shipped.cost, key
        x = np.linspace(shipped.breaks[0], shipped.breaks[-1], 200, endpoint=False)
        a, b = shipped.in_doubles(x), derived.in_doubles(x)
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
        (lambda text: text.replace('"version": 1', '"version": 3'), "version"),
        (lambda text: text.replace('"squarings": 0', '"squarings": 99'), "squarings"),
        (lambda text: text.replace('"symmetry"', '"simmetry"'), "simmetry"),
        (lambda text: "[" * 100_000, "Invalid JSON"),
    ],
)
def test_damaged_files(tmp_path, change, message):
    (tmp_path / "fit.json").write_text(change((FIXTURES / "fit-v1.json").read_text()))
    with pytest.raises(UsageError, match=message):
        Piecewise.load(tmp_path / "fit.json")


@pytest.mark.parametrize(
    ("fn", "domain"),
    [
        (np.tanh, None),
        (np.sin, (-7, 7)),
        (np.sin, (-1, 2)),
        (np.arctan, (-200, 200)),
        (lambda x: x - np.tanh(x), None),
    ],
    ids=["tanh", "sin", "lopsided", "several pieces", "flat at zero"],
)
def test_an_odd_fit_keeps_its_zero_and_its_sign_on_spu(spu, fn, domain):
    fit = mpc_approx.fit(fn, domain=domain, max_error=2e-3)
    x = np.repeat([0, *np.geomspace(2**-18, 0.9, 40)], 20).astype(np.float32)
    y, mirrored = spu(fit, np.stack([x, -x]))
    assert not y[x == 0].any()
    assert y.min() >= 0 >= mirrored.max()
    near = x < 0.01
    assert np.all(np.abs(y - fn(x))[near] <= 0.1 * x[near] + 1e-4)


def test_a_fit_keeps_within_its_limits_on_spu(spu):
    fit = mpc_approx.fit(lambda x: np.exp(-x * x), max_error=5e-3, limits=(0, 1))
    y = spu(fit, np.linspace(-4, 4, 4001, dtype=np.float32))
    assert 0 <= y.min() < y.max() <= 1


def test_a_fit_holds_beyond_its_domain_where_that_is_free_and_else_says_so():
    assert mpc_approx.fit(np.tanh, domain=(-3, 3), max_error=5e-3).domain is None
    narrow = mpc_approx.fit(np.tanh, domain=(-0.5, 0.5), max_error=1e-3)
    assert narrow.domain == (-0.5, 0.5)
    with pytest.warns(ApproximationWarning, match="from -0.5 to 0.5, but got 3"):
        narrow(np.array([0.2, 3]))


def test_version_2_is_written_only_when_needed(tmp_path):
    plain = mpc_approx.fit(lambda x: np.logaddexp(x, 0), max_error=1e-2)
    bounded, odd = (mpc_approx.fit(np.exp, domain=(0, 1), max_error=1e-2), mpc_approx.fit(np.tanh, max_error=1e-2))
    old_fields = json.loads((FIXTURES / "fit-v1.json").read_text())["fit"].keys()
    assert json.loads(plain.to_json())["fit"].keys() == old_fields
    for fit, version in (plain, 1), (bounded, 2), (odd, 2):
        for saved in fit, Policy(tanh=fit):
            saved.save(tmp_path / "saved.json")
            assert json.loads(saved.to_json())["version"] == version
            assert type(saved).load(tmp_path / "saved.json") == saved


def test_a_policy_saves_wide_only_when_set_and_never_its_network(tmp_path):
    assert json.loads(Policy(network="wan").to_json()) == json.loads(Policy().to_json())
    assert json.loads(Policy().to_json()).keys() == json.loads((FIXTURES / "policy-v1.json").read_text()).keys()
    Policy("fast").on_network("wan").widened().save(tmp_path / "policy.json")
    assert Policy.load(tmp_path / "policy.json") == Policy("fast", wide=True)


def test_a_jax_function_is_fitted_in_doubles():
    x = np.array([-600, -1, 0.5, 2**25], np.float32)
    np.testing.assert_allclose(mpc_approx.fit(jax.nn.elu, max_error=1e-3)(x), jax.nn.elu(x), atol=1e-3)


def test_points_are_fitted_and_drawn(random, tmp_path):
    x = random.permutation(np.linspace(-12, 12, 241))
    fit = mpc_approx.fit((x, mish(x)), max_error=1e-2)
    assert fit.domain == (-12, 12)
    assert np.abs(fit.in_doubles(x) - mish(x)).max() <= fit.max_error <= 1e-2
    between = np.linspace(-12, 50, 999)
    np.testing.assert_allclose(fit.in_doubles(between), mish(between), atol=1.1e-2)

    function, fitted = plot_fit(fit, (x, mish(x)), tmp_path / "fit.svg").axes[0].lines
    np.testing.assert_allclose(function.get_ydata(), mish(function.get_xdata()), atol=1e-3)
    np.testing.assert_allclose(fitted.get_ydata(), function.get_ydata(), atol=1e-2)
    assert "<svg" in (tmp_path / "fit.svg").read_text()


@pytest.mark.parametrize(
    "text",
    [
        "0,1.5\n2,-3\n",
        "\ufeffMy curve\r\nx,y\r\n\r\n0, 1.5\r\n2,-3\r\n,\r\n",
        "x;y\n0;1,5\n2;-3\n",
        "y\tx\n1.5\t0\n-3\t2\n",
        ",x,y\n0,0,1.5\n1,2,-3\n",
        "# from numpy.savetxt\n0.0e+00 1.5e+00\n2.0e+00  -3.0e+00",
    ],
)
def test_files_of_points(tmp_path, text):
    (tmp_path / "points.csv").write_bytes(text.encode())
    np.testing.assert_array_equal(points.read_points(tmp_path / "points.csv"), [[0, 2], [1.5, -3]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n0,1\n1,n/a\n", "line 3: '1,n/a'"),
        ("0,1,5\n1,2,5\n", "line 1"),
        ("#N/A,1\n1,2\n", "line 1"),
        ("x,y\n", "no points"),
    ],
)
def test_bad_files_of_points(cli, tmp_path, text, message):
    (tmp_path / "points.csv").write_text(text)
    status, _, errors = cli("fit", tmp_path / "points.csv")
    assert status == 2
    assert message in errors


def test_the_command_fits_points(cli, tmp_path):
    x = np.linspace(0, 2, 30)
    np.save(tmp_path / "points.npy", np.stack([x, x * x]))
    status, out, _ = cli("fit", tmp_path / "points.npy", "--max-error", 0.05, "--save", tmp_path / "fit.json")
    assert status == 0
    assert "holds from 0 to 2" in out
    np.testing.assert_allclose(Piecewise.load(tmp_path / "fit.json")(x), x * x, atol=0.05)


@pytest.mark.parametrize("fn", [expressions.parse("x*sigmoid(1.5*x) + x^2/8"), lambda x: x * np.tanh(x)])
def test_stock_cost_is_what_spu_sends(spu, fn):
    fit = mpc_approx.fit(fn, domain=(-2, 2), max_error=1e-2)
    sent = {point.name: point.bytes for point in compare_fit(fit, fn, other_budgets=False).points}
    spu(in_jax(fn), np.linspace(-2, 2, 1000, dtype=np.float32))
    assert sent == pytest.approx({"this fit": fit.cost.bytes, "stock SPU": spu.cost.bytes / 1000}, rel=0.05)


def test_expressions():
    x = np.array([-2.0, 0.5])
    np.testing.assert_array_equal(expressions.parse("max(x, 0, -x/4)")(x), [0.5, 0.5])
    np.testing.assert_array_equal(expressions.parse("(x > 0) - (x < 0) + 2^-1")(x), [-0.5, 1.5])
    for text, message in ("x;1/0", "invalid syntax"), ("sin(x, x)", "sin takes 1"), ("abs(x, out=x)", "out"):
        with pytest.raises(UsageError, match=message):
            expressions.parse(text)(x)
    np.testing.assert_array_equal(x, [-2, 0.5])
