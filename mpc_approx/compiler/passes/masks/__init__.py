"""Carries masks through a program, however they are written.

SPU turns −inf and `finfo.min` into the lowest number that it encodes, −2^44. The sum of two of them wraps round the
ring, and even −1e9 overflows in a product. So this pass follows every large number from where it enters:

  levels.py      what a mask is on plain JAX, what the ring holds for it, and how to change or read the latter
  suspects.py    which inputs may hold masks, judged by what the program does with them
  arithmetic.py  sums, products and comparisons of masked values
  nans.py        tests for NaN, which the ring does not hold at all
"""

from mpc_approx.compiler.passes.masks.arithmetic import carry_masks
from mpc_approx.compiler.passes.masks.nans import spell_out_nan_tests

__all__ = ["carry_masks", "spell_out_nan_tests"]
