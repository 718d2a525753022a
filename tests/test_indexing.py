"""Reads and writes at secret indices, against the same function on plain JAX."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mpc_approx
from mpc_approx import Policy, approximate, layers

# Each takes x (5, 6, 4), the ids i (3,), which repeat and leave the bounds, j (5, 2), and one start k.
READS = {
    "rows": lambda x, i, j, k: x[i],
    "one": lambda x, i, j, k: x[k],
    "middle axis": lambda x, i, j, k: x[:, j],
    "two axes": lambda x, i, j, k: x[i, :, i[::-1]],
    "beside a slice and a number": lambda x, i, j, k: x[1:4, i, 2],
    "beside constants": lambda x, i, j, k: x[np.array([4, 0, 2]), i],
    "one in each row": lambda x, i, j, k: x[jnp.arange(5), j[:, 0]],
    "clip": lambda x, i, j, k: jnp.take(x, i, axis=1, mode="clip"),
    "fill": lambda x, i, j, k: jnp.take(x, i, axis=0, mode="fill", fill_value=0),
    "fill integers": lambda x, i, j, k: jnp.take(j, i, axis=0),
    "bits": lambda x, i, j, k: (x > 0)[i],
    "along": lambda x, i, j, k: jnp.take_along_axis(x[..., 0], j, 1, mode="clip"),
    "along, filled": lambda x, i, j, k: x.at[jnp.arange(5)[:, None], j].get(mode="fill", fill_value=-7.5),
    "window": lambda x, i, j, k: lax.dynamic_slice(x, (k, 0, i[0]), (2, 6, 3)),
    "clamped window": lambda x, i, j, k: lax.dynamic_slice_in_dim(x, i[1], 4, 1),
    "mapped windows": lambda x, i, j, k: jax.vmap(lambda a, at: lax.dynamic_slice(a, at, (3, 2)))(x, j),
    "unsigned": lambda x, i, j, k: x[k.astype(np.uint8)],
    "long narrow rows": lambda x, i, j, k: jnp.take_along_axis(jnp.tile(x.reshape(5, -1), 41), j * 150, 1, mode="clip"),
}
WRITES = {
    "set": lambda x, i, j, k: x.at[i].set(x[:3] * 2),
    "set one": lambda x, i, j, k: x.at[:, k].set(0.5),
    "add": lambda x, i, j, k: x.at[:, i].add(x[:, :3]),
    "add, clipped": lambda x, i, j, k: x.at[i].add(1, mode="clip"),
    "two axes": lambda x, i, j, k: x.at[j[:, 0], 1:3, j[:, 1]].set(x[:, :2, 0]),
    "one in each row": lambda x, i, j, k: x.at[jnp.arange(5), j[:, 0]].add(x[:, 0]),
    "maximum": lambda x, i, j, k: x.at[i].max(x[2:]),
    "minimum": lambda x, i, j, k: x.at[:, i].min(x[:, :3]),
    "product": lambda x, i, j, k: x.at[i].multiply(x[2:] / 4),
    "counts": lambda x, i, j, k: jnp.bincount(j.ravel(), length=5),
    "window": lambda x, i, j, k: lax.dynamic_update_slice(x, x[:2, :, :3] + 1, (i[1], 0, k)),
    "mapped windows": lambda x, i, j, k: jax.vmap(lambda a, at: lax.dynamic_update_slice(a, a[:2, :2] * 0, at))(x, j),
    "gradient": lambda x, i, j, k: jax.grad(lambda x: (x[i] * x[:3]).sum())(x),
}
LOOPS = {
    "scan": lambda x, i, j, k: lax.scan(lambda at, _: (j[at, 0], x[at].sum()), k, None, length=60)[1],
    "while": lambda x, i, j, k: lax.fori_loop(0, jnp.int32(3), lambda n, y: y.at[i[n]].add(y[k]), x),
    "cond": lambda x, i, j, k: lax.cond(k > 0, lambda: x[k], lambda: x[i[0]]),
}


@pytest.fixture
def arguments(random):
    j = np.array([[1, 5], [0, 9], [4, -1], [2, 2], [1, 5]], np.int32)
    return random.normal(size=(5, 6, 4)).astype(np.float32), np.array([3, 11, -2], np.int32), j, np.int32(1)


def secret_indices(spu, function, *arguments):
    """The steps of the compiled program that take a secret index."""
    steps = re.findall(
        r"pphlo\.(?:dynamic_slice|dynamic_update_slice|custom_call @spu.gather).*", text(spu, function, arguments)
    )
    return [step for step in steps if "tensor<!pphlo.secret<i" in step or "gather" in step]


def text(spu, function, arguments):
    return spu.session.compile(function, *arguments).text


@pytest.mark.parametrize("cases", [READS, WRITES, LOOPS], ids=["reads", "writes", "loops"])
def test_indexing_matches_jax(spu, arguments, cases):
    def everything(*given):
        return {name: case(*given) for name, case in cases.items()}

    wanted = jax.jit(everything)(*arguments)
    for got in spu(approximate()(everything), *arguments), jax.jit(approximate()(everything))(*arguments):
        for name in cases:
            assert got[name].dtype == wanted[name].dtype
            np.testing.assert_allclose(got[name], wanted[name], atol=2e-4, rtol=0, err_msg=name)


@pytest.mark.parametrize("policy", [Policy(), Policy("exact", rewrites=False)], ids=["default", "exact"])
def test_no_policy_leaves_a_secret_index(spu, arguments, policy):
    def function(*given):
        return [case(*given) for case in (READS["rows"], READS["window"], WRITES["set one"], LOOPS["scan"])]

    assert not secret_indices(spu, approximate(policy)(function), *arguments)


def test_repeated_writes_of_public_and_secret_values(spu, arguments):
    """Equal steps become a loop. SPU's compiler would never end if these three did."""

    def function(x, i, j, k):
        for update in np.ones((6, 4), np.float32), np.full((6, 4), 4, np.float32), x[0]:
            x = x.at[k].add(update)
        return x

    np.testing.assert_allclose(spu(approximate()(function), *arguments), jax.jit(function)(*arguments), atol=1e-4)


def test_indices_among_the_weights_are_read_by_their_owner(spu, arguments):
    weights = {"table": arguments[0], "order": np.array([4, 0, 2], np.int32)}
    shared, run = mpc_approx.prepare(lambda w, x: jnp.tanh(x) + w["table"][w["order"]], weights, np.float32(0))
    assert [x.shape for x in shared.values() if x.dtype == np.int32] == []
    np.testing.assert_allclose(spu(run, shared, np.float32(0)), weights["table"][[4, 0, 2]], atol=2e-3)


def test_large_embedding_tables_use_one_hots(spu):
    shapes = jax.ShapeDtypeStruct((250_880, 1024), np.float32), jax.ShapeDtypeStruct((1,), np.int32)
    assert not secret_indices(spu, layers.embed, *shapes)


def test_reading_a_vocabulary_is_cheap(spu, random):
    logits, targets = random.normal(size=(4, 50_257)).astype(np.float32), np.array([[0], [50_256], [224], [225]])
    got = spu(approximate()(lambda x, i: jnp.take_along_axis(x, i, -1)), logits, targets)
    np.testing.assert_allclose(got, np.take_along_axis(logits, targets, -1), atol=1e-5)
    assert spu.cost.bytes < 2 * logits.size and spu.cost.messages < 60
