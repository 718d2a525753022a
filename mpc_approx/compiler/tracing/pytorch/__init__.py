"""The PyTorch front end: a module becomes a JAX function and its weights.

`function` is that function. `weights` separates a module from its tensors, and `saved` does so for a
`torch.export` program. `recorder` runs what is left on `tensors` that have shapes but no values, and notes each of
PyTorch's operations. `recording` replays them in JAX, through the table in `operations`.
This file alone loads without PyTorch.
"""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable
from typing import Any

from mpc_approx.errors import UsageError


def from_torch(module: Any, /, *examples: Any, **keywords: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Turns a PyTorch module into a JAX function and its weights, for `prepare`, `check` and `profile`.

        function, weights = mpc_approx.from_torch(model.eval(), ids, attention_mask=mask)
        shared, run = mpc_approx.prepare(function, weights, ids.numpy(), mask.numpy())

    Args:
      module: an `nn.Module`, a `torch.export.ExportedProgram`, or the path of a saved one. Loading a saved program can
        run code, so it must come from someone that you trust.
      *examples: inputs, of which only shapes and dtypes are read. Without any, faults show at the first call.
      **keywords: keyword inputs. Those that hold no array, such as `use_cache=False`, apply to every call.

    Returns:
      `function(weights, *inputs)`, which holds no weight and takes other shapes too. Keyword inputs may follow the
      others by position, in the examples' order.
      The weights, as NumPy arrays by state-dict name. A tensor on the meta device gives a `jax.ShapeDtypeStruct`.
    """
    _require_torch()
    from mpc_approx.compiler.tracing.pytorch.function import convert

    return convert(module, examples, keywords)


def without_weights() -> contextlib.AbstractContextManager[None]:
    """A block in which new modules put their parameters on the meta device, while their buffers keep their values."""
    _require_torch()
    from mpc_approx.compiler.tracing.pytorch.weights import parameters_on_meta

    return parameters_on_meta()


def _require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise UsageError("This needs PyTorch, which is not installed. Run: pip install 'mpc-approx[torch]'")
