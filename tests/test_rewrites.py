"""Each rewrite, on SPU with and without it: the results agree, and the cost falls."""

import pickle
import re
from pathlib import Path

import cloudpickle
import jax
import jax.numpy as jnp
import models_for_tests
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import mpc_approx
from mpc_approx import Policy, UsageError, layers
from mpc_approx.circuit.reals import Reals
from mpc_approx.compiler import emit, hoist, pipeline
from mpc_approx.compiler.program import trace_model
from mpc_approx.fits.functions import FUNCTIONS
from mpc_approx.fits.piecewise import Line, Piece, Piecewise
from mpc_approx.kernels.activation import Activation
from mpc_approx.kernels.fused import fuse
from mpc_approx.policy.ledger import Ledger
from mpc_approx.runtime.shorten import shortened

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(4, 16, 8)).astype(np.float32)
WEIGHTS = {
    name: RANDOM.normal(size=shape).astype(np.float32) / 2
    for name, shape in {"w": (8, 12), "b": (12,), "scale": (8,), "shift": (8,), "layers": (4, 8, 8)}.items()
}


def scores(x):
    return jnp.einsum("hqd,hkd->hqk", x / 4, x[:, ::-1])


def small(p):
    """These do not magnify a norm's random rounding, and keep GELU's input far from the end of its polynomial."""
    return p["w"] / 8


def residual_stream(p, x):
    for w in p["layers"]:
        x = x + (layers.layer_norm(x) @ (w / 8) + p["shift"])
    return layers.layer_norm(x)


def batch_norms(p, x):
    for w in p["layers"][:2]:
        y = jax.lax.conv_general_dilated(x, w[None], (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))
        x = jnp.maximum((y - p["shift"]) * jax.lax.rsqrt(p["scale"] ** 2 + 1), 0)
    return x


CASES = {
    "centre_residual_streams": (residual_stream, "messages"),
    "fold_batch_norms": (batch_norms, "bytes"),
    "fold_norm_scales": (lambda p, x: jax.nn.gelu(layers.layer_norm(x, p["scale"], p["shift"]) @ small(p)), "bytes"),
    "fold_activation_gains": (lambda p, x: jax.nn.gelu(layers.layer_norm(x) @ small(p) + p["b"]), "bytes"),
    "fuse_activations": (lambda p, x: mpc_approx.activations.gelu(x @ p["w"] + p["b"]), "bytes"),
    "prune": (lambda p, x: (jax.nn.gelu(x @ p["w"]) + x[..., :1]).transpose(1, 0, 2)[-1], "bytes"),
    "skip_hidden_scores": (
        lambda p, x: jax.nn.softmax(jnp.where(jnp.tri(16, dtype=bool) & (x[:, None, :, 0] > -9), scores(x), -1e9)),
        "bytes",
    ),
    "convert_bits_safely": (lambda p, x: jnp.where(jnp.tile(x, 100) > 0, jnp.tile(x, 100), 0.5), "bytes"),
    "keep_booleans": (lambda p, x: jnp.where((x > 0).astype(np.float32)[:, :1] > 0, x, 0.5), "bytes"),
    "exact_constants": (lambda p, x: x * 8.0, "bytes"),
    "lay_out_products": (lambda p, x: scores(x), "messages"),
}


def run_with(spu, rewrites, function):
    graph = pipeline.optimize(trace_model(function, WEIGHTS, (X,)).graph, Ledger(Policy()), rewrites)
    shared, graph = hoist.hoist(graph)
    arrays = [*(hoist.compute(node, jax.tree.leaves(WEIGHTS)) for node in shared.values()), X]
    return spu(lambda arrays: emit.emit(graph, arrays), arrays)[0], spu.cost


@pytest.mark.parametrize("rewrite", pipeline.REWRITES, ids=lambda rewrite: rewrite.__name__)
def test_results_stay_and_cost_falls(spu, rewrite):
    function, measure = CASES[rewrite.__name__]
    (before, cost_before), (after, cost_after) = (run_with(spu, rewrites, function) for rewrites in ((), (rewrite,)))
    np.testing.assert_allclose(after, before, atol=5e-4)
    np.testing.assert_allclose(after, function(WEIGHTS, X), atol=2.5e-3)
    assert getattr(cost_after, measure) < getattr(cost_before, measure)


MANUAL = (Path(__file__).parent.parent / "docs" / "rewrites.md").read_text(encoding="utf-8")


def test_the_manual_lists_each_rewrite_in_order():
    listed = re.findall(r"^\| `(\w+)` \| [A-Z]", MANUAL.split("## Masks")[0], re.MULTILINE)
    assert listed == [rewrite.__name__ for rewrite in pipeline.REWRITES]


def test_the_manuals_example_saves_a_product(spu):
    example = {}
    exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], example)

    def function(p, x):
        return p["scale"] * x + x * p["shift"]

    (_, before), (y, after) = (run_with(spu, each, function) for each in ((), (example["factor_products"],)))
    np.testing.assert_allclose(y, function(WEIGHTS, X), atol=1e-4)
    assert after.bytes == before.bytes / 2


def test_a_softmax_takes_its_scale_for_free(spu):
    costs = []
    for function in lambda p, x: jax.nn.softmax(x), lambda p, x: jax.nn.softmax(x / 0.7):
        y, cost = run_with(spu, (), function)
        np.testing.assert_allclose(y, function(WEIGHTS, X), atol=2.5e-3)
        costs.append(cost.bytes)
    assert costs[1] <= costs[0]


def test_logits_for_an_argmax_are_not_truncated(spu):
    def function(p, x):
        return (x @ p["w"]).argmax(-1)

    (before, cost_before), (after, cost_after) = (
        run_with(spu, rewrites, function) for rewrites in ((), pipeline.REWRITES)
    )
    np.testing.assert_array_equal(after, before)
    assert cost_before.bytes - cost_after.bytes == 28 * 4 * 16 * 12


@pytest.mark.parametrize("public", [(False, False), (True, False), (False, True)])
def test_untruncated_logits_may_be_large_and_do_not_copy_their_weights(spu, public):
    table, x, session = WEIGHTS["w"].T * 1000, X[0, :3] * 1000, spu.session
    shared = [session.share(array, public=flag) for array, flag in zip((table, x), public, strict=True)]
    program = session.compile(mpc_approx.approximate()(lambda table, x: (x @ table.T).argmax(-1)), *shared)
    np.testing.assert_array_equal(session.reveal(session.run(program, *shared)), (x @ table.T).argmax(-1))
    assert re.search(r"pphlo.dot %arg0,", program.text)


@pytest.mark.parametrize(
    ("name", "error", "size"),
    [("gelu", 2.1e-3, 408), ("gelu_erf", 2.1e-3, 408), ("silu", 1.1e-3, 512), ("softplus", 1e-3, 484)],
)
def test_activations_after_a_product_keep_their_bounds(spu, name, error, size):
    tails = np.geomspace(4, 2**25, 500)
    x = np.concatenate([np.linspace(-10, 10, 20_000), tails, -tails]).astype(np.float32)[:, None]
    exact, one = FUNCTIONS[name](x.astype(np.float64)), np.ones((1, 1), np.float32)

    def function(w, x):
        return Activation(name, choice="default")(x @ w)

    shared, run = mpc_approx.prepare(function, one, x)
    for call, weights in (run, shared), (mpc_approx.approximate()(function), one):
        for y in spu(call, weights, x), call(weights, x):
            assert np.abs(y - exact).max() <= error
        assert spu.cost.bytes / x.size == pytest.approx(52 + 28 + size, abs=1)


@given(st.integers(2, 6), st.integers(0, 999))
def test_the_fused_circuit_is_the_same_function(half_degree, seed):
    random = np.random.default_rng(seed)
    piece = Piece(2, 0.25, (*random.normal(size=2 * half_degree), float(random.integers(1, 9))))
    fit = Piecewise((0, 4), (piece,), Line(*random.normal(size=2)), Line(random.normal(), 5), "even", "square")
    assume(fused := fuse(fit))
    x = Reals(np.float64, np).load(np.linspace(-6, 6, 200))
    np.testing.assert_allclose(fused.circuit(x).data, fit.circuit(x).data, atol=1e-8)


def test_gelu_after_a_mask_takes_any_input(spu):
    mask = np.where(np.arange(12) % 2, 0, -1e12).astype(np.float32)
    y = spu(mpc_approx.approximate()(lambda x, w: jax.nn.gelu(x @ w + mask)), X, WEIGHTS["w"])
    np.testing.assert_allclose(y, jax.nn.gelu(X @ WEIGHTS["w"]) * (mask == 0), atol=2.1e-3)


def test_weights_are_multiplied_as_they_are_stored(spu):
    shared, run = mpc_approx.prepare(lambda p, x: jax.nn.gelu(x @ p["w"]), WEIGHTS, X[0, :1])
    assert [array.shape for array in shared.values()] == [(12, 8)]
    assert re.search(r"pphlo.dot %arg0,", spu.session.compile(run, shared, X[0, :1]).text)


def test_no_more_bits_are_converted_at_once_than_spu_does_safely(spu):
    """Beyond 50,000, a race in SPU corrupts a value about once in a thousand calls, which is too rare to wait for."""
    x = RANDOM.normal(size=(3, 40_000)).astype(np.float32)
    function = mpc_approx.approximate()(lambda x: jax.nn.gelu(x) + (x > 1))
    text = spu.session.compile(function, x).text
    converted = re.findall(r"(%\d+) = pphlo.convert \S+ : \(tensor<[\dx]*!pphlo.secret<i1>>\)", text)
    readers = [line for line in text.splitlines() if re.search(rf"= .*({'|'.join(converted)})\b", line)]
    assert readers
    assert all(
        re.search("pphlo.(reshape|slice)", line) or int(re.search(r"tensor<(\d+)x!", line)[1]) <= 50_000
        for line in readers
    )
    assert max(map(int, re.findall(r"prefer_a.* \(tensor<(\d+)x!pphlo.secret<i32>>", text))) <= 50_000
    np.testing.assert_allclose(spu(function, x), jax.nn.gelu(x) + (x > 1), atol=2.1e-3)


def test_a_long_mean_is_exact(spu):
    x = np.full(50_000, 3.0, np.float32)
    assert abs(spu(jnp.mean, x) - 3) > 0.1
    with pytest.warns(mpc_approx.ApproximationWarning):
        assert abs(spu(mpc_approx.approximate()(jnp.mean), x) - 3) < 1e-3


def test_equal_layers_become_a_loop(spu, monkeypatch):
    def function(stack, x):
        seen = []
        for w in stack:
            x = jax.nn.gelu(x @ w) + x
            seen.append(x.sum(0))
        return x, seen[1:]

    stack = list(RANDOM.normal(size=(5, 8, 8)).astype(np.float32) / 4)
    shared, run = mpc_approx.prepare(function, stack, X[0])
    rolled, text, cost = spu(run, shared, X[0]), spu.session.compile(run, shared, X[0]).text, spu.cost
    monkeypatch.setattr(emit, "find_loops", lambda graph: [])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=5e-3), rolled, spu(run, shared, X[0]))
    assert cost.bytes == spu.cost.bytes
    assert len(text) < len(spu.session.compile(run, shared, X[0]).text) / 2


STEPS = [
    lambda x: jnp.tanh(x) + x.sum(-1, keepdims=True),
    lambda x: x.swapaxes(0, -1),
    lambda x: x[..., -3:],
    lambda x: x[1:] if len(x) > 1 else x,
    lambda x: x[::2],
    lambda x: x.reshape(-1, x.shape[-1])[None],
    lambda x: jnp.concatenate([x, x * 3], 1),
    lambda x: jnp.einsum("abc,adc->abd", x, x) / 64,
    lambda x: jax.nn.softmax(x / 2 + jnp.where(np.tri(*x.shape[1:], dtype=bool), 0, -1e9)),
    lambda x: x * np.linspace(-1, 1, x.shape[1], dtype=np.float32)[:, None],
    lambda x: jnp.where(x[:1] > 0.1, x, 0.5),
    lambda x: jax.lax.dynamic_update_slice(x, x[:, :1] * 2, (0, 99, 0)),
    lambda x: jax.lax.scan(lambda c, row: (c + row, c * 0.5), x[0], x, reverse=True)[1],
]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=6))
def test_random_programs_keep_their_results(steps):
    def function(x):
        for step in steps:
            x = step(x)
        return x

    graph = trace_model(lambda _, x: function(x), None, (X[:3, :5],)).graph
    plain, rewritten = (
        pipeline.optimize(graph, Ledger(Policy("precise")), rewrites) for rewrites in ((), pipeline.REWRITES)
    )
    expected = jax.jit(lambda x: plain.evaluate([x]))(X[:3, :5])
    np.testing.assert_allclose(jax.jit(lambda x: emit.emit(rewritten, [x]))(X[:3, :5]), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_prepared_weights_serve_other_lengths_and_stay_out_of_the_program(spu):
    model, weights = models_for_tests.build("GPT2LMHeadModel", num_hidden_layers=1)
    other, ids = (
        models_for_tests.build("GPT2LMHeadModel", num_hidden_layers=1, seed=1)[1],
        np.arange(6, dtype=np.int32)[None],
    )

    def forward(weights, ids):
        return model(ids, params=weights).logits[:, -1]

    prepared = mpc_approx.prepare(forward, weights, ids)
    sent = cloudpickle.dumps(prepared.run)
    assert not any(leaf.tobytes()[:16] in sent for leaf in jax.tree.leaves(weights))
    np.testing.assert_allclose(
        spu(pickle.loads(sent), prepared.weights, ids[:, :3]), forward(weights, ids[:, :3]), atol=0.01
    )
    assert sum(x.size for x in prepared.weights.values()) < 1.02 * sum(x.size for x in jax.tree.leaves(weights))

    first, second = (
        spu.session.compile(each.run, each.weights, ids)
        for each in (prepared, mpc_approx.prepare(forward, other, ids + 7))
    )
    assert first.text == second.text
    signature = re.search(r"func.func @main\((.*)\) -> (.*) {", first.text)
    assert all("pphlo.secret" in part for part in (*signature[1].split(", "), signature[2]))
    assert "reveal" not in first.text
    assert not re.search(r"pphlo.convert .*secret<\w+>>\) -> tensor<[\dx]*[a-z]+\d+>", first.text)


def test_prepare_refuses_what_would_go_wrong():
    function = CASES["fold_activation_gains"][0]
    prepared = mpc_approx.prepare(function, jax.eval_shape(lambda: WEIGHTS), X)
    for call, message in [
        (lambda: prepared.weights, "derive"),
        (lambda: prepared.run(WEIGHTS, X), "not the prepared weights"),
        (lambda: prepared.derive(WEIGHTS | {"b": X}), "differ in shape"),
        (lambda: prepared.derive(WEIGHTS | {"b": WEIGHTS["b"] * np.nan}), "NaN"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()


def test_shortened_programs_keep_every_step_and_free_large_arrays(spu):
    def function(x):
        return layers.layer_norm(x)[:, 0]

    x = RANDOM.normal(size=(4, 768)).astype(np.float32)
    text = spu.session.compile(function, x).text
    short = shortened(text)
    assert len(short) < 0.7 * len(text)
    steps, short_steps = (re.findall(r"= (pphlo\.\w+)", each) for each in (text, short))
    assert steps == short_steps
    large = re.findall(r"pphlo.free %\w+ (?=: tensor<4x768x)", text)
    assert large and all(step in short for step in large)
    np.testing.assert_allclose(spu(function, x), function(x), atol=2e-3)
