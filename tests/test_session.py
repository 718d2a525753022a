import gc

import jax.numpy as jnp
import numpy as np
import psutil
import pytest

from mpc_approx import RunError, layers

X = np.arange(4, dtype=np.float32)


def test_an_operation_that_spu_lacks_is_named_and_the_session_goes_on(spu):
    with pytest.raises(RunError, match="operation fft"):  # SPU's compiler aborts its process here.
        spu(lambda x: jnp.fft.fft(x).real, X)
    np.testing.assert_allclose(spu.session(jnp.square)(X), X * X, atol=1e-4)


def test_compiling_runs_in_the_background_and_ends_when_dropped(spu, monkeypatch):
    monkeypatch.setenv("MPC_APPROX_CACHE", "")
    before = set(psutil.Process().children())
    program = spu.session.compile(layers.layer_norm, X)
    (compiler,) = set(psutil.Process().children()) - before
    del program
    gc.collect()
    assert not compiler.is_running()
