"""PyTorch's operations in JAX, in the forms that the compiler recognises. `table` explains an entry."""

from mpc_approx.compiler.tracing.pytorch.operations import elementwise, indexing, layers, reductions, shapes, windows
from mpc_approx.compiler.tracing.pytorch.operations.table import OPERATIONS

__all__ = ["OPERATIONS", "elementwise", "indexing", "layers", "reductions", "shapes", "windows"]
