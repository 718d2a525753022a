"""The audit of compiled programs, and their cache."""

import dataclasses
import os

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
import spu as stock
from jax import lax
from spu.utils import frontend

from mpc_approx import UsageError
from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.runtime import cache
from mpc_approx.runtime.compilation import SpuProgram
from mpc_approx.support import spu_audit

X = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]], np.float32)
ONE = np.int32(1)


def compiled(function, settings=None, public=(False, False, True)):
    """For a secret matrix, a secret index and a public index."""
    return SpuProgram(settings or SpuSettings(), function, (X, ONE, ONE), public)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, i, p: x[p, i], "dynamic_slice reads at a secret index"),
        (lambda x, i, p: x[jnp.stack([i, p])], "dynamic_slice reads"),
        (lambda x, i, p: x.at[jnp.stack([i, p])].add(1), "secret index"),
        (lambda x, i, p: lax.fori_loop(0, p, lambda _, y: lax.cond(p > 0, lambda: y * y[i], lambda: y), x), "reads"),
        (lambda x, i, p: lax.dynamic_update_slice(x, x[:1, :1], (p, i)), "dynamic_update_slice writes"),
        (lambda x, i, p: lax.top_k(x, 1), "topk opens comparisons"),
        (lambda x, i, p: lax.while_loop(lambda n: n < 3, lambda n: n + 1, i), "while has a secret condition"),
    ],
)
def test_what_leaks_is_refused_by_name(function, message):
    with pytest.raises(UsageError, match=message):
        compiled(function).text  # noqa: B018


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("%0 = pphlo.convert %a : (tensor<!pphlo.secret<f32>>) -> tensor<f32>", "convert opens a secret"),
        ("%0 = pphlo.custom_call @spu.reveal(%a) : (tensor<!pphlo.secret<f32>>) -> tensor<f32>", "reveal opens"),
        ("pphlo.custom_call @spu.dbg_print(%a) : (tensor<!pphlo.secret<f32>>) -> ()", "dbg_print opens"),
        ("%0:2 = pphlo.custom_call @novel(%a) : (tensor<f32>) -> (tensor<f32>, tensor<f32>)", "novel is not known"),
        ('%0, %1 = "pphlo.shuffle"(%a) ({', "shuffle is not known"),
    ],
)
def test_openings_and_unknown_operations_are_refused(step, message):
    with pytest.raises(UsageError, match=message):
        spu_audit.require_safe(f"module {{\n    {step}\n}}")


def test_only_a_baseline_may_leak():
    assert "dynamic_slice" in compiled(lambda x, i, p: x[i], SpuSettings(baseline=True)).text


def test_safe_forms_run(spu):
    def function(x, i, p):
        return (
            x[p],
            x[jnp.stack([p, p - 1])],
            lax.dynamic_update_slice(x, -x[:1, :2], (i, p)),
            jnp.median(x[0]),  # Left alone, SPU's compiler would use its top-k for this.
            jnp.argsort(x[0]),
            lax.cond(i > 0, lambda: x + 1, lambda: x),
            lax.fori_loop(0, p, lambda _, y: 2 * y, x),
            x.argmax(-1),
        )

    session = spu.session
    shared = *session.share((X, ONE)), session.share(ONE, public=True)
    results = session.reveal(session.run(session.compile(function, *shared), *shared))
    for result, expected in zip(results, jax.jit(function)(X, ONE, ONE), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-3)


def test_a_users_own_device_gets_the_same_audit(monkeypatch):
    original = stock.api.compile
    monkeypatch.setattr(stock.api, "compile", lambda *arguments: spu_audit.compile_safely(original, *arguments))

    def compile_(function):
        secret = [stock.libspu.Visibility.VIS_SECRET] * 2
        return frontend.compile(frontend.Kind.JAX, function, (X, ONE), {}, ["x", "i"], secret, lambda _: ["y"])[0].code

    assert b"simple_sort" in compile_(lambda x, i: jnp.sort(x[0])[2])
    with pytest.raises(UsageError, match="secret index"):
        compile_(lambda x, i: x[i])


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """Gives the files of an empty cache."""
    monkeypatch.setenv("MPC_APPROX_CACHE", str(tmp_path))
    return lambda: sorted((tmp_path / "programs").glob("*"))


def test_a_repeated_program_is_not_compiled_again(kept):
    text = compiled(lambda x, i, p: x * 1234.5).text
    before = psutil.Process().children()
    again = compiled(lambda x, i, p: x * 1234.5)
    assert psutil.Process().children() == before
    assert again.text == text
    (path,) = kept()
    assert [each.stat().st_mode & 0o077 for each in (path, path.parent)] == [0, 0]
    path.write_bytes(path.read_bytes()[:-1])
    assert compiled(lambda x, i, p: x * 1234.5).text == text


def test_all_that_shapes_a_program_is_in_its_key(kept):
    table = np.arange(2000, dtype=np.float32)
    other = np.where(table == 1000, np.nextafter(table, np.inf), table)
    settings = SpuSettings()

    def divide(table):
        return lambda x, i, p: jnp.sort(table / x[0, 0])[3]

    programs = [
        compiled(divide(table)),
        compiled(divide(other)),
        compiled(divide(table), public=(True, False, True)),
        compiled(divide(table), dataclasses.replace(settings, invert_before_broadcast=True)),
        compiled(divide(table), dataclasses.replace(settings, baseline=True)),
    ]
    assert len({program.text for program in programs}) == len(kept()) == len(programs)


def test_the_cache_drops_what_was_used_longest_ago(kept, monkeypatch):
    entries = [cache.Entry(bytes([i])) for i in range(3)]
    for entry in entries[:2]:
        entry.write("program")
    monkeypatch.setattr(cache, "MAX_BYTES", sum(path.stat().st_size for path in kept()))
    for path in kept():
        os.utime(path, (0, 0))
    entries[0].read()
    entries[2].write("program")
    assert [entry.read() for entry in entries] == ["program", None, "program"]


@pytest.mark.parametrize("folder", ["", os.devnull], ids=["turned off", "not writable"])
def test_programs_compile_without_a_cache(monkeypatch, folder):
    monkeypatch.setenv("MPC_APPROX_CACHE", folder)
    assert "pphlo.negate" in compiled(lambda x, i, p: -x).text
