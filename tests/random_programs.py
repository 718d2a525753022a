"""Seeded random programs, and whether we run them rightly. `python -m benchmarks.proof` runs thousands."""

import dataclasses
import inspect
import warnings
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from program_allowance import Allowance
from program_steps import ENDINGS, STEPS

import mpc_approx
from mpc_approx.analysis.quality import measures
from mpc_approx.analysis.quality.stages import Stages, Subject

# Few shapes, so that JAX compiles each operation of the reference only a few times.
SHAPES = ((3, 8), (4, 5))
# A result that is neither right nor refused, and that no property of the plain function explains.
FAILURES = ("wrong", "crashed")


def _repeated(f, x, length):
    return lax.scan(lambda h, _: (0.9 * h + 0.1 * f(h), h[0, 0]), x, None, length=length)[0]


def _counted(f, x):
    return lax.while_loop(lambda state: state[0] < 2, lambda state: (state[0] + 1, f(state[1])), (0, x))[1]


def _gradient(f, x):
    return jax.grad(lambda x: (f(x) * (1 + jnp.arange(x.shape[-1]) % 3)).sum())(x)


# How a step is called, and how often each way is drawn.
CALLS = {
    "plain": (60, lambda f, x: f(x)),
    "residual": (8, lambda f, x: x + f(x)),
    "jit": (2, lambda f, x: jax.jit(f)(x)),
    "checkpoint": (1, lambda f, x: jax.checkpoint(f)(x)),
    "vmap": (4, lambda f, x: jax.vmap(f)(jnp.stack([-x, x]))[1]),
    "short scan": (3, lambda f, x: _repeated(f, x, 3)),
    "long scan": (1, lambda f, x: _repeated(f, x, 50)),
    "while": (3, _counted),
    "cond": (3, lambda f, x: lax.cond(x[0, 0] > x[1, 1], f, jnp.negative, x)),
    "grad": (12, _gradient),
}


class Draw:
    """What a step chooses from. Its weights and secret inputs join those of the program."""

    # JAX's older softmax needs `initial` beside `where`.
    initial = {"initial": -np.inf} if inspect.signature(jax.nn.softmax).parameters["initial"].default is None else {}

    def __init__(self, seed, shape, weights, secrets):
        self.random, self.shape, self._weights, self._secrets = np.random.default_rng(seed), shape, weights, secrets
        self.rows, self.columns = shape
        self.square = self.columns, self.columns

    def choice(self, *options):
        return options[self.random.integers(len(options))]

    def magnitude(self):
        """Half are of the size of a model's activations, and half anywhere from 1e-3 to 1e6."""
        return 10 ** self.random.uniform(*self.choice((-0.5, 1), (-3, 6)))

    def floats(self, shape, magnitude):
        return (self.random.normal(size=shape) * magnitude).astype(np.float32)

    def integers(self, low, high, shape):
        return np.asarray(self.random.integers(low, high, shape), np.int32)

    def matrix(self):
        return self.weight(self.floats(self.square, self.choice(0.3, 0.3, 0.3, 1e-3, 0.02, 5)))

    def weight(self, value):
        self._weights[name := f"w{len(self._weights)}"] = value
        return name

    def secret(self, value):
        self._secrets[name := f"s{len(self._secrets)}"] = value
        return name


@dataclass(frozen=True)
class Step:
    name: str
    call: str
    seed: int


@dataclass(frozen=True)
class Program:
    """A description from which `build` makes the function. Leaving a step out changes no other."""

    seed: int
    under: str
    shape: tuple[int, int]
    magnitude: float
    steps: tuple[Step, ...]
    ending: str

    @staticmethod
    def random(seed):
        draw = Draw(seed, (0, 0), {}, {})
        odds = np.array([share for share, _ in CALLS.values()])
        steps = tuple(
            Step(draw.choice(*_STEP_NAMES), str(draw.random.choice(list(CALLS), p=odds / odds.sum())), i)
            for i in range(draw.choice(1, 2, 2, 3, 4))
        )
        ending = draw.choice("identity", draw.choice(*ENDINGS))
        return Program(
            seed, draw.choice("prepare", "approximate"), draw.choice(*SHAPES), draw.magnitude(), steps, ending
        )

    def __str__(self):
        steps = [step.name if step.call == "plain" else f"{step.call}({step.name})" for step in self.steps]
        return f"seed {self.seed}, {self.under}, x ~ {self.magnitude:.2g}: {' -> '.join([*steps, self.ending])}"

    def build(self):
        """`function, weights, inputs`, to be called as `function(weights, inputs)`."""
        weights, inputs = {}, {}

        def draw(part):
            return Draw((self.seed, part), self.shape, weights, inputs)

        inputs["x"] = draw(100).floats(self.shape, self.magnitude)
        steps = [(CALLS[step.call][1], STEPS[step.name](draw(step.seed))) for step in self.steps]
        ending = ENDINGS[self.ending](draw(101))

        def function(weights, inputs):
            x, arrays = jnp.asarray(inputs["x"]), weights | inputs
            for call, step in steps:
                x = call(lambda x, step=step: step(x, arrays), x)
            return ending(x, arrays)

        return function, weights, inputs

    def simpler(self):
        if self.ending != "identity":
            yield dataclasses.replace(self, ending="identity")
        for i, step in enumerate(self.steps):
            before, after = self.steps[:i], self.steps[i + 1 :]
            yield dataclasses.replace(self, steps=(*before, *after))
            if step.call != "plain":
                yield dataclasses.replace(self, steps=(*before, dataclasses.replace(step, call="plain"), *after))


# Steps that choose among several forms are drawn more often than those with one.
_STEP_NAMES = [name for name, step in STEPS.items() for _ in range(3 if step.__name__ == name else 1)]


@dataclass(frozen=True)
class Outcome:
    """`verdict` is "right", "refused", "too large", "resolution", "stated error", or one of `FAILURES`."""

    verdict: str
    detail: str = ""


def emulated(program, function, weights, inputs):
    return Stages(Subject(function, weights, (inputs,), under=program.under)).emulated((inputs,))


def on_spu(spu):
    """Runs programs as users do, given `spu(function, *arguments)`."""

    def run(program, function, weights, inputs):
        if program.under == "approximate":
            return jax.tree.leaves(spu(mpc_approx.approximate()(function), weights, inputs))
        shared, prepared = mpc_approx.prepare(function, weights, inputs)
        return jax.tree.leaves(spu(prepared, shared, inputs))

    return run


def outcome(program, run=emulated):
    function, weights, inputs = program.build()
    exact = [np.asarray(y) for y in jax.tree.leaves(function(*jax.tree.map(jnp.asarray, (weights, inputs))))]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", mpc_approx.ApproximationWarning)
            got = run(program, function, weights, inputs)
    except mpc_approx.UsageError as error:
        return Outcome("refused", str(error))
    except Exception as error:
        return Outcome("crashed", f"{type(error).__name__}: {error}"[:500])
    errors = [measures.errors(a, b) for a, b in zip(exact, got, strict=True)]

    def is_within(allowed):
        with np.errstate(invalid="ignore"):
            left = [np.where(error <= slack, 0, error - slack) for error, slack in zip(errors, allowed, strict=True)]
        return all(measures.Criteria().judge("", y, error).passes for y, error in zip(exact, left, strict=True))

    if is_within([0] * len(exact)):
        return Outcome("right")
    allowance = Allowance(function, (weights, inputs))
    if allowance.too_large or not all(np.isfinite(y).all() for y in exact):
        return Outcome("too large")
    worst = int(np.argmax([measures.Criteria().judge("", *pair).value for pair in zip(exact, errors, strict=True)]))
    place = np.argmax(errors[worst])
    detail = f"got {np.ravel(got[worst])[place]:.6g} for {exact[worst].ravel()[place]:.6g}"
    if any(map(is_within, allowance.growing(stated=False))):
        return Outcome("resolution", detail)
    return Outcome("stated error" if any(map(is_within, allowance.growing(stated=True))) else "wrong", detail)


def shrunk(program, run=emulated):
    """The simplest form of a program that has the same verdict."""
    verdict = outcome(program, run).verdict
    while smaller := next((each for each in program.simpler() if outcome(each, run).verdict == verdict), None):
        program = smaller
    return program


def passes_check(program):
    function, weights, inputs = program.build()
    return mpc_approx.check(function, weights, inputs, under=program.under).ok
