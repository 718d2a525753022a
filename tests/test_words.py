from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mpc_approx.circuit.emulation import Emulation
from mpc_approx.circuit.fixed import concatenate
from mpc_approx.circuit.format import MAX_BITS_AT_ONCE, Format
from mpc_approx.circuit.primitive import Kernel
from mpc_approx.circuit.word import Word

MASK = 0x0F0F_3355_00FF_1234


@dataclass(frozen=True)
class Gates(Kernel):
    def exact(self, a, b):
        return jnp.zeros((*a.shape, 7), np.int32)

    def circuit(self, a, b):
        packed, signed = Word.packed([a, b, a, b], 16), Word.of(a - b)
        fields = [
            packed.field(44, 8),
            ((packed & (packed >> 16)) ^ MASK).field(30, 12),
            ((packed << 3) | signed).field(56, 4),
            (packed & MASK).parity.field(),
            signed.sign.field(5),
            Word.of(a).filled_down.field(0, 20),
            packed.map(lambda words: jnp.roll(words, 1)).field(16, 2),
        ]
        return concatenate([field.column for field in fields])


def on_python_integers(a, b):
    rows = []
    for x, y, previous in zip(a.tolist(), b.tolist(), np.roll(a + (b << 16), 1).tolist(), strict=True):
        packed = x + (y << 16) + (x << 32) + (y << 48)
        rows.append(
            [
                packed >> 44 & 255,
                ((packed & packed >> 16) ^ MASK) >> 30 & 4095,
                (packed << 3 | x - y) >> 56 & 15,
                (packed & MASK).bit_count() % 2,
                x < y,
                2 ** x.bit_length() - 1,
                previous >> 16 & 3,
            ]
        )
    return rows


@pytest.mark.parametrize("ring_bits", [64, 128])
def test_gates_on_spu_in_emulation_and_on_the_bill(spu, other_spu, random, ring_bits):
    a, b = random.integers(0, 2**15, (2, 500))
    a[:3] = 0, 1, 2**16 + 5  # The last carries into the next lane.
    expected, operands = on_python_integers(a, b), [a.astype(np.int32), b.astype(np.int32)]
    parties = spu if ring_bits == 64 else other_spu("aby3", ring_bits)
    np.testing.assert_array_equal(parties(Gates(), *operands), expected)
    assert Gates().bill(operands, [True, True], ring_bits).bytes == pytest.approx(parties.cost.bytes, rel=0.01)
    with jax.experimental.enable_x64():
        emulate = jax.jit(lambda a, b: Gates().run(Emulation(Format(ring_bits)), [a, b])[0])
        np.testing.assert_array_equal(emulate(*operands), expected)


def test_many_bits_are_converted_in_parts(spu):
    @dataclass(frozen=True)
    class LowBits(Kernel):
        def exact(self, x):
            return x % 4

        def circuit(self, x):
            return Word.of(x).field(0, 2)

    x = np.arange(MAX_BITS_AT_ONCE + 100, dtype=np.int32)
    np.testing.assert_array_equal(spu(LowBits(), x), x % 4)
    assert spu.cost.bytes == pytest.approx(LowBits().bill([x], [True]).bytes, rel=0.01)
    lowered = jax.jit(LowBits()).trace(x).lower(lowering_platforms=("interpreter",)).as_text()
    assert f"(tensor<{MAX_BITS_AT_ONCE}xi32>) -> tensor<{MAX_BITS_AT_ONCE}xi32>" in lowered
