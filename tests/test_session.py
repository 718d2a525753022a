import concurrent.futures
import errno
import gc
import itertools
import os
import tempfile
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

from mpc_approx import RunError, Session, UsageError, layers
from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.runtime import compilation
from mpc_approx.runtime.compilation import SpuProgram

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


def test_a_handle_works_only_in_its_own_session(spu, other_spu):
    ours, theirs = spu.session, other_spu().session
    foreign = [theirs.share(-X) for _ in range(3)]
    x = ours.share(X)
    for handle in foreign:
        with pytest.raises(UsageError, match="another Session"):
            ours.reveal(handle)
        with pytest.raises(UsageError, match="another Session"):
            ours.run(ours.compile(jnp.negative, x), handle)
    np.testing.assert_array_equal(ours.reveal(x), X)


def test_a_program_runs_only_as_it_was_compiled(spu):
    session = spu.session
    x, index = session.share((X, np.int32(1)))
    program = session.compile(lambda x, i: x[i], x, session.share(np.int32(1), public=True))
    leaky = SpuProgram(SpuSettings(baseline=True), lambda x, i: x[i], (X, np.int32(1)), [False, False])
    for arguments, message in [
        ((program, x, index), "Array 1 is secret"),
        ((leaky, x, index), "other settings"),
        ((program, x), "takes 2 arrays"),
        ((program, index, index), r"Array 0 is int32\[\]"),
        ((program, X, index), "Call `share`"),
    ]:
        with pytest.raises(UsageError, match=message):
            session.run(*arguments)


def test_threads_take_turns(spu):
    session = spu.session
    program = session.compile(jnp.square, X)

    def square(offset):
        return session.reveal(session.run(program, session.share(X + offset)))

    before = session.cost.bytes
    square(0)
    once = session.cost.bytes - before
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        # Enough runs for SPU's log to be cut short on the way.
        results = list(pool.map(square, range(400), timeout=300))
    np.testing.assert_allclose(results, (X + np.arange(400)[:, None]) ** 2, atol=1e-3)
    assert session.cost.bytes - before == 401 * once > 0


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.float32("nan"), "NaN"),
        (np.array(np.nan, jnp.bfloat16), "NaN"),
        (np.complex64(complex(0, np.nan)), "NaN"),
        (1.2345e15, "beyond"),
        (-1.2345e15, "beyond"),
        (np.inf, "beyond"),
        (np.int64(1234512345123), "does not fit int32"),
        (np.uint64(2**32), "does not fit uint32"),
        (12345 * 10**30, "other than numbers"),
        ("12345", "other than numbers"),
    ],
)
def test_what_does_not_fit_is_refused(spu, value, message):
    with pytest.raises(UsageError, match=message) as refusal:
        spu.session.share({"good": X, "bad": np.array([value, value])})
    assert "2345" not in str(refusal.value)


def test_masks_and_the_largest_values_are_shared(spu):
    masks = [-np.inf, -1e30, *(jnp.finfo(dtype).min for dtype in (np.float32, np.float64, jnp.bfloat16))]
    assert all(value <= -(2.0**44) for value in spu.session.reveal(spu.session.share(masks)))
    for array in np.float32([-(2.0**44), 1.7e13]), np.int64([-(2**31), 2**31 - 1]), np.array([True, False]):
        np.testing.assert_array_equal(spu.session.reveal(spu.session.share(array)), array)


def test_a_dropped_program_is_freed(spu):
    session = spu.session
    x = session.share(X)
    program = session.compile(jnp.negative, x)
    session.run(program, x)
    name, reference = session._installed[program], weakref.ref(program)
    del program
    gc.collect()
    assert reference() is None
    assert name in session._garbage


def test_traces_of_old_shapes_do_not_pile_up(monkeypatch):
    traced = []
    function = jax.jit(lambda x: traced.append(x.shape) or -x)
    monkeypatch.setattr(compilation, "_traced", itertools.count(compilation._PROGRAMS_BETWEEN_CLEARINGS - 2))
    counts = []
    for _ in range(3):
        SpuProgram(SpuSettings(), function, [X], [False])
        counts.append(len(traced))
    assert counts == [1, 1, 2]


def test_a_full_disk_gets_a_plain_message(monkeypatch):
    def on_a_full_disk(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setenv("MPC_APPROX_CACHE", "")
    monkeypatch.setattr(tempfile, "mkdtemp", on_a_full_disk)
    monkeypatch.setattr(tempfile, "TemporaryFile", on_a_full_disk)
    for start in Session, lambda: SpuProgram(SpuSettings(), jnp.negative, [X], [False]):
        with pytest.raises(RunError, match=r"No space left on device.*TMPDIR"):
            start()
