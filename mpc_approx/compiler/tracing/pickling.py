"""Pickles a function without the secret arrays that it closes over."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from mpc_approx.compiler.tracing import secrecy
from mpc_approx.compiler.tracing.secrecy import ClosedOverArrays, Withheld


def dumps_without_secrets(function: Callable[..., Any], *, small_too: bool) -> bytes:
    """Leaves only the shape of each secret array. With `small_too`, also of those that could be settings."""
    arrays = ClosedOverArrays(function)
    withheld = arrays.secret + arrays.small if small_too else arrays.secret
    shapes = [Withheld(each.abstract.shape, each.abstract.dtype) for each in withheld]
    stream = io.BytesIO()
    with arrays.replaced(withheld, shapes) as stripped:
        _Pickler(stream).dump((stripped, arrays.marked))
    return stream.getvalue()


def loads(pickled: bytes) -> Callable[..., Any]:
    function, marked = pickle.loads(pickled)
    for array in marked:
        secrecy.public(array)
    return function


class _Pickler(cloudpickle.Pickler):
    """Also withholds the arrays that only pickling finds, such as those that a `__getstate__` makes."""

    def reducer_override(self, value: Any) -> Any:
        if not secrecy.is_public(value):
            if secrecy.is_concrete_array(value) and secrecy.looks_secret(value):
                return Withheld, (value.shape, value.dtype)
            if secrecy.is_from_torch(value) and hasattr(value, "untyped_storage"):
                return Withheld, (tuple(value.shape), np.dtype(np.float32))
        return super().reducer_override(value)
