import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpc_approx.compiler.graph import SECRET, WEIGHT
from mpc_approx.compiler.patterns import either, kernel, moved, op, reshaped, rewrite, rule, scalar, var
from mpc_approx.compiler.tracing.capture import from_jaxpr
from mpc_approx.kernels.log_softmax import LogSoftmax
from mpc_approx.kernels.normalization import Normalize
from mpc_approx.kernels.softmax import Softmax

X, W = np.arange(6, dtype=np.float32).reshape(2, 3), np.full((2, 3), 2, np.float32)


def graph_of(function):
    return from_jaxpr(jax.make_jaxpr(function)(X, W), [SECRET, WEIGHT])


def result_of(function):
    return graph_of(function).outputs[0]


def test_only_commutative_operations_match_in_either_order():
    assert (var("x") * scalar("c")).match(result_of(lambda x, w: 3 * x)).c == 3
    assert (var("x") - scalar("c")).match(result_of(lambda x, w: x - 3)).c == 3
    assert not (var("x") - scalar("c")).match(result_of(lambda x, w: 3 - x))
    assert (1 + var()).match(result_of(lambda x, w: x + 1))
    assert not (2 + var()).match(result_of(lambda x, w: x + 1))


def test_a_repeated_name_stands_for_one_node():
    square = var("x") * var("x")
    assert square.match(result_of(lambda x, w: (x + 1) * (x + 1)))
    assert not square.match(result_of(lambda x, w: (x + 1) * (x + 2)))
    # The first order of the product binds x to the wrong factor, so the matcher must go back.
    assert (var("x") * var() + var("x")).match(result_of(lambda x, w: w * x + x)).x.sources == {SECRET}


def test_dtypes_roles_and_operand_counts():
    assert (var("w", role="weight") * var(role="activation")).match(result_of(lambda x, w: x * w)).w.is_weight
    assert not (var(role="weight") * var(role="weight")).match(result_of(lambda x, w: x * w))
    assert op("add", dtype="int").match(result_of(lambda x, w: x.astype(int) + 1))
    assert not op("add", dtype="int").match(result_of(lambda x, w: x + 1))
    choice = result_of(lambda x, w: lax.select(x > 0, x, w))
    assert op("select_n", var(dtype="bool"), ...).match(choice)
    assert not op("select_n", var(dtype="bool")).match(choice)


def test_kernels_and_optional_steps():
    logs = result_of(lambda x, w: LogSoftmax()(x).T.reshape(-1))
    assert moved(kernel(Softmax, var("x"))).match(logs).x.op == "input"
    assert not moved(kernel(Normalize)).match(logs)
    assert not reshaped(kernel(Softmax)).match(logs)
    shifted = either(op("exp") + scalar("c"), op("exp")).named("y")
    assert shifted.match(result_of(lambda x, w: jnp.exp(x) + 2)).c == 2
    assert shifted.match(result_of(lambda x, w: jnp.exp(x))).y.op == "exp"


def test_a_rule_that_declines_is_offered_the_next_match():
    @rule(var("a") + var("b"))
    def keep_the_weight(a):
        return a if a.is_weight else None

    (result,) = rewrite(graph_of(lambda x, w: x + w), keep_the_weight).evaluate([X, W])
    np.testing.assert_array_equal(result, W)


def test_repeat_offers_a_replacement_to_the_rules_again():
    @rule(op("sin", var("x")))
    def to_cos(builder, x):
        return builder.bind(lax.cos_p, x)

    @rule(op("cos", var("x")))
    def to_negative(builder, x):
        return builder.bind(lax.neg_p, x)

    graph = graph_of(lambda x, w: jnp.sin(x))
    assert rewrite(graph, to_cos, to_negative).outputs[0].op == "cos"
    assert rewrite(graph, to_cos, to_negative, repeat=True).outputs[0].op == "neg"
