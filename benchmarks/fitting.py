"""The fitter beside NFGen and the published approximations, on SPU at equal error.

    python -m benchmarks.fitting

Each peer runs first, and our budget is the error that it had on SPU. NFGen gets its cheapest degree from 1 to 8.
"""

import contextlib
import io
import itertools
import time

import jax.numpy as jnp
import numpy as np
from NFGen import funcs
from NFGen import main as nfgen
from scipy import stats

import mpc_approx
from benchmarks import peers, stock
from mpc_approx.fits.functions import FUNCTIONS
from mpc_approx.policy import published

TOLERANCE = 1e-3
# Where a degree cannot work, NFGen takes minutes to reach its own limit. So many pieces are never its cheapest.
nfgen.MAX_BREAKS = 200
TARGETS = {
    **{name: (FUNCTIONS[name], (-12, 12)) for name in ("gelu", "silu", "sigmoid", "tanh", "softplus", "mish", "erf")},
    "exp": (np.exp, (-12, 0)),
    "sin": (np.sin, (-6, 6)),
    "log": (np.log, (0.1, 50)),
}


def from_nfgen(fn, domain, degree):
    """NFGen's pieces, evaluated with care: secret bits pick the coefficients for free, and Horner's rule runs once."""
    with contextlib.redirect_stdout(io.StringIO()):
        found = nfgen.sampled_poly_fit(
            *domain,
            degree,
            TOLERANCE,
            fn,
            18,
            44,
            ms=1000,
            zero_mask=1e-8,
            derivative_flag=False,
            error_metric=("sampled", "absolute_error"),
            plain_method="Cheby",
        )
    breaks, coefficients, scales = funcs.result_orgnize(found[1], found[0], found[2])
    pieces = (np.reshape(coefficients, (len(breaks) - 1, -1)) * np.reshape(scales, (len(breaks) - 1, -1))).astype(float)
    # Powers of x itself would round too badly at 18 bits, so each piece is restated in its own interval, scaled to ±1.
    rows = [
        np.polynomial.Polynomial(piece).convert(domain=ends)
        for piece, ends in zip(pieces, itertools.pairwise(breaks), strict=True)
    ]
    rows = [[*row.mapparms(), *np.pad(row.coef, (0, degree + 1 - len(row.coef)))] for row in rows]
    held = [[0, 0, fn(np.array([edge], float))[0], *[0] * degree] for edge in domain]
    table = (np.round(np.array([held[0], *rows, held[1]]) * 2**18) / 2**18).astype(np.float32)

    def evaluate(x):
        above = (x[:, None] >= np.array([*breaks[:-1], breaks[-1] + 2**-17], np.float32)).astype(jnp.int32)
        offset, gain, *terms = (table[0] + above.astype(jnp.float32) @ np.diff(table, axis=0)).T
        return published.horner(offset + gain * x, terms)

    return evaluate


def measure(method, fn, domain):
    x = np.linspace(*domain, 10_000, dtype=np.float32)
    y, figures = stock.run(lambda x: method(x), x)
    return figures["bytes"] / x.size, np.abs(y - fn(x.astype(float))).max()


def main():
    ratios = []
    print("| Function | Peer | Its bytes | Its error | Our bytes | Our error | Fit s |\n|---|---|--:|--:|--:|--:|--:|")
    for name, (fn, domain) in TARGETS.items():
        tried = []
        for degree in range(1, 9):
            with contextlib.suppress(Exception):  # NFGen gives up on a degree by raising.
                tried.append(measure(from_nfgen(fn, domain, degree), fn, domain))
        results = {"NFGen": min(each for each in tried if each[1] <= 2 * TOLERANCE)}
        results |= {label: measure(method, fn, domain) for label, method in peers.APPROXIMATIONS.get(name, {}).items()}
        for label, (size, error) in results.items():
            began = time.perf_counter()
            fit = mpc_approx.fit(fn, domain=domain, max_error=error)
            seconds, ours = time.perf_counter() - began, measure(fit, fn, domain)
            ratios += [ours[0] / size] * (label == "NFGen")
            print(
                f"| {name} | {label} | {size:,.0f} | {error:.1e} | {ours[0]:,.0f} | {ours[1]:.1e} | {seconds:.1f} |",
                flush=True,
            )
    print(f"\nOur bytes over NFGen's, geometric mean: {stats.gmean(ratios):.3f}")


if __name__ == "__main__":
    main()
