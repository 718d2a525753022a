"""The numerical rules keep a program's meaning, on formulas that they match and on near misses.

On plain JAX the elementary kernels are exact, so this shows a wrong axis, sign or factor, and needs no compilation for
SPU. `test_numerics.py` tests the circuits.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import mpc_approx

norm = jnp.linalg.norm


def rows(x):
    return norm(x, axis=-1, keepdims=True)


# Each takes two square arrays, so that a wrong axis still broadcasts, and positive numbers p. The names are those of
# kernels that must be among the counts.
FORMULAS = {
    "norm of columns": ("norm", lambda a, b, p: a / norm(a, axis=0)),
    "norms of rows, along columns": ("norm", lambda a, b, p: a / norm(a, axis=1)),
    "norm of another array": ("norm", lambda a, b, p: b * lax.rsqrt((a * a).sum(1)[:, None] + 0.5)),
    "two weights": ("norm", lambda a, b, p: jnp.sqrt(2 * a * a + 3 * b * b + p + 1)),
    "squares that broadcast": ("norm", lambda a, b, p: jnp.sqrt(a * a + (b * b).sum(0))),
    "squares that all broadcast": ("sqrt", lambda a, b, p: jnp.sqrt((a * a).sum(1)[:, None] + (b * b).sum(1))),
    "negative weight": ("sqrt", lambda a, b, p: jnp.sqrt(p + 99 + -2 * a * a)),
    "negative epsilon": ("sqrt", lambda a, b, p: jnp.sqrt((p + 1) ** 2 + -1)),
    "own dot": ("norm", lambda a, b, p: jnp.sqrt(jnp.einsum("ij,ij->j", a, a)) + jnp.sqrt(a[0] @ a[0])),
    "dot with the transpose": ("sqrt", lambda a, b, p: jnp.sqrt(jnp.einsum("ij,ji->i", p, p))),
    "heavy squares": ("norm", lambda a, b, p: b / jnp.sqrt(50 * a * a + 1)),
    "squares over a number": ("norm", lambda a, b, p: jnp.sqrt((a * a + p) / (1 - 0.9 ** p[0, 0]))),
    "negative sum over a negative number": (None, lambda a, b, p: jnp.sqrt((a * a + (p - 99)) / -p[0, 0])),
    "floor under a root": ("norm", lambda a, b, p: a / jnp.sqrt(jnp.maximum((a * a).sum(0), 3.0))),
    "cosines of rows": ("norm", lambda a, b, p: (a * b).sum(1) / (norm(a, axis=1) * norm(b, axis=1))),
    "cosines with crossed axes": ("norm", lambda a, b, p: (a * b).sum(1) / (norm(a, axis=0) * norm(b, axis=0))),
    "all cosines": ("norm", lambda a, b, p: a @ b / (rows(a) * norm(b, axis=0))),
    "all cosines, crossed": ("norm", lambda a, b, p: a @ b / (rows(a).T * norm(b, axis=0)[:, None])),
    "cosine with a large epsilon": ("norm", lambda a, b, p: a[0] @ b[0] / (norm(a[0]) * norm(b[0]) + 0.5)),
    "reciprocals": ("divide", lambda a, b, p: a * (3 / p[0]) + b * (0.2 / p) + a * p[:, :1] ** -2 + 7 * (1 / p[0, 0])),
    "reciprocal roots": ("rsqrt", lambda a, b, p: a[0] * lax.rsqrt(p) + a * (-4 / jnp.sqrt(p[0])) + 9 * p**-0.5),
    "powers": ("pow", lambda a, b, p: p**a + p**0.3 + a**-3 + 2.0**a + 0.5**b + 1.0**a + jnp.cbrt(a) + b**10.0),
    "integer exponents": ("pow", lambda a, b, p: b ** (a > 0).astype(int) + (1 - 0.9 ** (a > 0).astype(int))),
    "exp minus one": ("expm1", lambda a, b, p: (jnp.exp(a) - 1) * (1 - jnp.exp2(b)) + (jnp.exp(a) - 2)),
    "remainders": ("divide", lambda a, b, p: a % p[0] + (a * 99).astype(int) % (p * 9).astype(int)),
    "log of a softmax of columns": ("log_softmax", lambda a, b, p: jnp.log(nn.softmax(a / 2, 0).T[1:3])),
    "log of a masked softmax": ("log_softmax", lambda a, b, p: jnp.log(nn.softmax(a, where=b < 1) + 1e-3)),
    "probability of a label": ("logsumexp", lambda a, b, p: jnp.log((nn.softmax(a) * np.eye(4)).sum(0))),
    "probability under a mask": ("logsumexp", lambda a, b, p: jnp.log((nn.softmax(a) * (p >= p[0, 0])).sum())),
    "log of a mixture": ("logsumexp", lambda a, b, p: jnp.log(0.3 * nn.sigmoid(a) + 0.7 * jnp.exp(b[0]))),
    "log of a signed mixture": ("log", lambda a, b, p: jnp.log(4 + a * nn.sigmoid(b) - nn.sigmoid(a))),
    "clipped probabilities": ("softplus", lambda a, b, p: jnp.log(1 - jnp.clip(nn.sigmoid(a), 0.2, 0.9))),
    "clamped column": ("softplus", lambda a, b, p: jnp.log(1 - lax.clamp(0.3, nn.sigmoid(a)[:, 0], 0.6) + 1e-3)),
    "waves": ("sin", lambda a, b, p: jnp.sin(a) * jnp.cos(b)),
    "log1p": ("softplus", lambda a, b, p: jnp.log1p(-nn.sigmoid(a)) + jnp.log1p(nn.sigmoid(b))),
    "choice of exponentials": (None, lambda a, b, p: jnp.log(jnp.where(a > 0, jnp.exp(b), 2.0))),
    "logsumexp of columns": ("logsumexp", lambda a, b, p: nn.logsumexp(a, 0, keepdims=True) + nn.logsumexp(b)),
    "weighted logsumexp": (None, lambda a, b, p: nn.logsumexp(a, 1, b=p)),
    "shift along the wrong axis": ("logsumexp", lambda a, b, p: jnp.log(jnp.exp(a - a.max(1)).sum(1)) + a.max(1)),
    "another shift back": ("logsumexp", lambda a, b, p: jnp.log(jnp.exp(a - b[:, :1]).sum(1)) + b[0]),
    "shift back, crossed": ("logsumexp", lambda a, b, p: jnp.log(jnp.exp(a - b[0][:, None]).sum(1))[:, None] + b[0]),
    "ratios": ("exp", lambda a, b, p: -3 * p * jnp.exp(a) / (b * jnp.exp(b[0])) + a / jnp.exp(b) ** 2),
    "ratio that cancels": (None, lambda a, b, p: b[0] * (s := nn.sigmoid(a)) / s),
    "over a sum of exponentials": ("logsumexp", lambda a, b, p: b / jnp.exp(a).sum(0) - 2 / nn.softmax(a)),
    "mean under a mask": ("divide", lambda a, b, p: a.sum() / (p > 0).astype(a.dtype).sum()),
    "gradient at a secret place": (
        "softmax",
        lambda a, b, p: jax.grad(lambda a: jnp.log(nn.softmax(a)[1, b[0].argmax()]))(a),
    ),
    "gradient with another divisor": (
        "softmax",
        lambda a, b, p: jax.grad(lambda a: ((s := nn.softmax(a))[:, 0] / lax.stop_gradient(s[:, 1])).sum())(a),
    ),
    "argmax across the softmax": ("softmax", lambda a, b, p: nn.softmax(a * 2 + b.T * 3, 1).argmax(0)),
    "argmax of all of a softmax": ("softmax", lambda a, b, p: nn.softmax(a, 1).argmax()),
    "argmax of falling functions": ("argmax", lambda a, b, p: (-2 * nn.sigmoid(a)).argmax(1) + 4 * (0.5**a).argmax(1)),
    "argmax under a mask": ("argmax", lambda a, b, p: nn.softmax(a, where=a < a.max(-1, keepdims=True)).argmax(-1)),
    "top-k values": ("top_k", lambda a, b, p: lax.top_k(jnp.tanh(a), 2)[0] + lax.top_k(3 * jnp.log(p), 2)[0]),
    "thresholds": (None, lambda a, b, p: (nn.sigmoid(a) > 0.7) + 2 * (jnp.tanh(b) <= -0.2) + 4 * (nn.sigmoid(b) < 1.5)),
    "empty arrays": (None, lambda a, b, p: jnp.log(a[:0] / p[0]).sum() + norm(a[:, :0], axis=1) + nn.logsumexp(b)),
}


@pytest.mark.filterwarnings("ignore::mpc_approx.ApproximationWarning")
@pytest.mark.parametrize("name", FORMULAS)
def test_rules_keep_the_meaning(random, name):
    kernel, formula = FORMULAS[name]
    a, b = random.normal(size=(2, 4, 4)).astype(np.float32)
    p = random.uniform(0.5, 3, (4, 4)).astype(np.float32)
    approximation = mpc_approx.approximate()
    got = jax.jit(approximation(formula))(a, b, p)
    # Fits of sigmoid, softplus and softmax remain, and several of them may add up.
    np.testing.assert_allclose(got, jax.jit(formula)(a, b, p), rtol=5e-3, atol=5e-3)
    assert kernel is None or kernel in approximation.counts
