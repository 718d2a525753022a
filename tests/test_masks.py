"""Masks of every size and origin, through every operation that is used on them: SPU against plain JAX."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import mpc_approx
from mpc_approx import Policy
from mpc_approx.analysis.quality.emulator import Emulator
from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.compiler import pipeline
from mpc_approx.compiler.program import trace_model
from mpc_approx.errors import UnsupportedError
from mpc_approx.kernels.softmax import Softmax
from mpc_approx.policy.ledger import Ledger

pytestmark = pytest.mark.filterwarnings("ignore::mpc_approx.ApproximationWarning")

LOWEST = float(np.finfo(np.float32).min)
X = np.array([[1, 2, 3, 4], [0.5, -1.25, 2, -3]], np.float32)
SHOWN = np.array([[1, 1, 1, 0], [0, 1, 0, 1]], bool)
# Older JAX needs `initial` beside `where`.
INITIAL = {"initial": -np.inf} if inspect.signature(nn.softmax).parameters["initial"].default is None else {}
# The ring's limit. Beyond it, results only have to be beyond it on the same side.
SATURATED = 2.0**44


def assert_matches(got, expected, name):
    got, expected = (np.asarray(x, np.float64) for x in (got, expected))
    got, expected = (np.clip(x, -SATURATED, SATURATED) for x in (got, expected))
    np.testing.assert_allclose(got, expected, atol=4e-3, rtol=1e-3, err_msg=name)


def compare(spu, function, *arguments):
    """`function` returns a dictionary of cases, which run as one program."""
    got, expected = spu(mpc_approx.approximate()(function), *arguments), function(*map(jnp.asarray, arguments))
    for name in expected:
        assert_matches(got[name], expected[name], name)


def written_masks(big, x, shown, flags):
    """x without the entries that are not `SHOWN`, in each way that a program can write that, one below the other."""
    ways = [
        x + np.where(SHOWN, 0, big).astype(np.float32),
        jnp.where(shown, x, big),
        x.at[np.nonzero(~SHOWN)].set(big),
    ]
    if np.isfinite(big):
        ways += [x + (1 - flags) * big, x + (flags - 1) * -big]
    return jnp.concatenate(ways)


def uses(y, other, temperature):
    """`other` holds masks too."""
    return {
        "softmax": nn.softmax(y / 0.7),
        "cold softmax": nn.softmax(y / 0.003),
        "secret temperature": nn.softmax(y / temperature),
        "secret factor": nn.softmax(y * temperature),
        "two masks": nn.softmax(y * 1.5 + other),
        "three masks": jnp.argmax((y + other + other) * 3.5 + 1, -1),
        "log_softmax": jnp.exp(nn.log_softmax(y / 0.7)),
        "logsumexp": nn.logsumexp(y * 2.5, -1),
        "exp": jnp.exp(y * 0.3) + 10 ** (y - 4),
        "max": (y / 0.3 + 1).max(-1),
        "argmin": jnp.argmin(-y * 2.5, -1),
        "top_k": lax.top_k(y / 0.7 + other, 2)[1],
    }


def predicates(y):
    return {
        "isinf": jnp.isinf(y),
        "isfinite": jnp.isfinite(y),
        "isnan": jnp.isnan(y),
        "above -1e8": y > -1e8,
        "below -1e20": y <= -1e20,
        "above -inf": y > -np.inf,
    }


def test_a_temperature_keeps_a_mask(spu):
    def function(x, arrived):
        return {
            "softmax": nn.softmax(x.at[:, 3].set(-np.inf) / 0.7),
            "argmax": jnp.argmax(arrived * 3.5 + jnp.where(x > 2.5, LOWEST, 0) + arrived, -1),
            "isinf": jnp.isinf(jnp.where(x > 0, x, -np.inf)),
        }

    compare(spu, function, X, np.where(SHOWN, X, -np.inf).astype(np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("big", [-np.inf, LOWEST, -1e9])
def test_written_masks_survive_what_is_done_with_them(spu, big):
    def function(temperature, *arguments):
        y = written_masks(big, *arguments)
        return uses(y, y, temperature)

    compare(spu, function, np.float32(0.02), X, SHOWN, SHOWN.astype(np.float32))


@pytest.mark.slow
def test_masks_in_an_input_survive_what_is_done_with_them(spu):
    y = np.concatenate([np.where(SHOWN, X, big) for big in (-np.inf, LOWEST, -1e30, -1e12, -1e9, -1e4)])
    compare(spu, uses, y.astype(np.float32), y.astype(np.float32), np.float32(0.02))


def test_masks_keep_their_values_and_answer_tests(spu):
    def function(arrived, *arguments):
        cases = {f"{name} of an input": test for name, test in predicates(arrived).items()}
        for big in -np.inf, LOWEST, -1e30, -1e12, -1e9:
            y = written_masks(big, *arguments)
            results = {"itself": y, "over 0.7": y / 0.7, "sum": y + y * 0.01, **predicates(y * 0.3)}
            cases |= {f"{name} of {big}": result for name, result in results.items()}
        x, shown, _ = arguments
        mixed = jnp.where(x > 2, -np.inf, jnp.where(shown, x, LOWEST))
        cases["a bound beyond a scaled input"] = arrived * 0.01 > -1e12
        cases["a floor under an input"] = jnp.maximum((x + arrived) / 0.7, -50)
        return cases | {"two kinds": jnp.isinf(mixed), "lowest": mixed == LOWEST, "clipped": jnp.maximum(mixed, -5)}

    compare(spu, function, np.where(SHOWN, X, -np.inf).astype(np.float32), X, SHOWN, SHOWN.astype(np.float32))


def test_tests_for_nan_find_where_plain_jax_makes_one(spu):
    def function(x, shown):
        masked, gaps = jnp.where(x > 2.5, x, -np.inf), jnp.where(shown, x, np.nan)
        return {
            "a row that is all masked": jnp.nan_to_num(nn.softmax(masked)),
            "infinities that cancel": jnp.isnan(masked - masked.max(-1, keepdims=True)),
            "NaN as a mask": jnp.nansum(gaps * 2 + 1, -1),
            "a quotient": jnp.isfinite(x / (x - 2)),
            "a logarithm": jnp.isfinite(jnp.log(x - 1)),
        }

    compare(spu, function, X, SHOWN)


def test_a_large_bias_stays_a_bias(spu):
    def function(x, large):
        causal = np.tri(2, 4, dtype=bool)
        return {
            "beside another": nn.softmax(x + np.array([-9999, -10_000, -10_001, -9998.5], np.float32)),
            "made up for": nn.softmax(large + np.where(causal, 0, -1e4).astype(np.float32)),
            "all masked": nn.softmax(jnp.where(causal & (np.arange(2) > 0)[:, None], x, LOWEST)),
            "left out by where": nn.softmax(nn.log_softmax(x, where=causal, **INITIAL) * 20),
            "a loss": -(causal * nn.log_softmax(jnp.where(causal, x, LOWEST))).sum(-1).mean(),
        }

    compare(spu, function, X, X + np.triu(np.full((2, 4), 1e4, np.float32), 1))


def test_masks_enter_a_loop(spu):
    def function(x, shown):
        masked = jnp.where(shown, x, -np.inf) * 0.01
        return {"loop": lax.fori_loop(0, 50, lambda _, best: jnp.maximum(best, (masked * 300).max(-1)), x[:, 0] - 20)}

    compare(spu, function, X, SHOWN)


CAUSAL = np.tri(16, dtype=bool)
BIAS = np.where(CAUSAL, 0, LOWEST).astype(np.float32)
HIDDEN = {
    "where": lambda s, keys: jnp.where(CAUSAL, s / 8, -np.inf),
    "with padding": lambda s, keys: s / 8 + jnp.where(CAUSAL & (keys > 0), 0, LOWEST),
    "flags": lambda s, keys: s / 8 + (1 - CAUSAL * (keys > 0).astype(np.float32)) * -1e9,
    "two masks and a temperature": lambda s, keys: (s / 8 + BIAS + (1 - keys) * LOWEST) / 0.7,
    "filled again": lambda s, keys: s / 8 + jnp.where(BIAS + keys == 0, LOWEST, BIAS),
    "clipped": lambda s, keys: jnp.maximum(s / 8 + BIAS, LOWEST),
    "half precision": lambda s, keys: s / 8 + np.where(CAUSAL, 0, -65504).astype(np.float32),
}
NOT_HIDDEN = {
    "a bias": lambda s, keys: s + np.where(CAUSAL, 0, -1e4).astype(np.float32),
    "a sign that is secret": lambda s, keys: (s + BIAS) * keys,
    "a condition on an input's mask": lambda s, keys: jnp.where(~CAUSAL & (keys > -1e8), LOWEST, s),
}


@pytest.mark.parametrize("name", [*HIDDEN, *NOT_HIDDEN])
def test_only_blocks_that_are_certainly_hidden_are_skipped(name):
    def function(_, q, keys):
        return nn.softmax((HIDDEN | NOT_HIDDEN)[name](q @ q.T, keys))

    inputs = np.ones((16, 4), np.float32), np.ones(16, np.float32)
    graph = pipeline.optimize(trace_model(function, None, inputs).graph, Ledger(Policy()))
    (softmax,) = (node.kernel for node in graph.nodes if isinstance(node.kernel, Softmax))
    assert bool(softmax.spans) == (name in HIDDEN)


def test_a_pooled_network_is_not_suspected_of_masks():
    def function(p, x):
        return jnp.maximum((x @ p["w"] - p["mean"]) * p["scale"] + p["bias"], 0).max(0)

    weights = {"w": X.T @ X, "mean": X[0], "scale": X[0], "bias": X[1]}
    for under in "prepare", "approximate":
        graph = pipeline.optimize(trace_model(function, weights, (X,), under=under).graph, Ledger(Policy()))
        assert sorted(node.kind for node in graph.nodes if node.kind in ("max", "lt", "mul", "multiply")) == [
            "max",
            "mul",
        ]


def test_masks_that_spu_cannot_tell_apart_are_refused():
    def function(_, x):
        return jnp.isinf(jnp.where(x > 0, -np.inf, jnp.where(x < -1, LOWEST, x)).min(-1))

    with pytest.raises(UnsupportedError, match="one value for all masks"):
        mpc_approx.prepare(function, None, X)


BIGS = -np.inf, LOWEST, -1e30, -1e12, -1e9, -1e6


def random_masked_program(seed):
    """A masked array, some steps that keep masks, and a use. No mask hides the second column, so no row is empty."""
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    def masking():
        big, hidden = pick(*BIGS), (random.random(X.shape) < 0.4) & (np.arange(4) != 1)
        finite = max(big, LOWEST)
        return pick(
            lambda y, a: y + np.where(hidden, big, 0).astype(np.float32),
            lambda y, a: jnp.where(a["shown"], y, big),
            lambda y, a: y.at[np.nonzero(hidden)].set(big),
            lambda y, a: y + (1 - a["shown"].astype(np.float32)) * finite,
            lambda y, a: y - jnp.where(a["shown"], 0, -big),
            lambda y, a: y + a["mask"],
        )

    def step():
        factor = pick(0.01, 0.3, 1 / 0.7, 3, 40.5)
        return pick(
            masking(),
            masking(),
            lambda y, a: y * factor,
            lambda y, a: y / np.array([[factor], [2]], np.float32),
            lambda y, a: y / a["temperature"],
            lambda y, a: y * a["temperature"],
            lambda y, a: y - y.max(-1, keepdims=True),
            lambda y, a: jnp.maximum(y, LOWEST),
            lambda y, a: -(-y + 1),
            lambda y, a: jnp.concatenate([y[1:], y[:1]]) + y,
            lambda y, a: jnp.pad(y, [(0, 0), (0, 1)], constant_values=-np.inf)[:, :4],
        )

    steps = [masking(), *(step() for _ in range(random.integers(5)))]
    use = pick(lambda y: y.max(-1), lambda y: nn.logsumexp(y, -1), lambda y: jnp.argmax(y, -1), lambda y: y.max(-1) > 1)

    def function(_, arguments):
        y = arguments["x"]
        for each in steps:
            y = each(y, arguments)
        return use(y)

    shown = SHOWN | (np.arange(4) == 1)
    mask = np.where(shown[::-1], 0, pick(*BIGS)).astype(np.float32)
    x = random.normal(size=X.shape).astype(np.float32)
    return function, {"x": x, "shown": shown, "mask": mask, "temperature": np.float32(pick(0.25, 0.5, 4))}


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_with_masks_in_emulation(seed):
    function, arguments = random_masked_program(seed)
    model = trace_model(function, None, (arguments,), under="approximate")
    graph = pipeline.optimize(model.graph, Ledger(Policy()))
    (got,) = Emulator(graph, SpuSettings()).run(model.operands(None, (arguments,)))
    expected = np.asarray(function(None, jax.tree.map(jnp.asarray, arguments)), np.float64)
    np.testing.assert_allclose(got, expected, atol=0.02, rtol=2e-3)
