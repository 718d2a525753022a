"""Speculative decoding: one pass reads the newest token and the client's guesses at the next ones.

The model chooses a token after each of them, just as a step would. A choice counts only if all guesses before it were
right, and the others are blanked before the client sees any. Every pass takes the same number of slots, and the
client's secret mask switches off those of wrong guesses, so the other parties cannot tell how many held.
"""

from __future__ import annotations

import numbers
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mpc_approx.errors import UsageError
from mpc_approx.inference.constraints import Text
from mpc_approx.inference.decoding import Decoder, Past, State, doubled_slots, past_of
from mpc_approx.inference.drafts import Guess
from mpc_approx.inference.programs import program_key, resize_shared
from mpc_approx.inference.request import Job, Request, max_slots_with_gaps, require_decoder
from mpc_approx.inference.sampling import Noise
from mpc_approx.inference.shared import Executable, SharedModel
from mpc_approx.inference.token_loop import OnTokens, Progress, TokenLoop
from mpc_approx.models import Model
from mpc_approx.models.backend import Cache, Weights

DEFAULT_GUESSES = 7
MAX_GUESSES = 16
# In the place of a guess that was not made, or of a token that does not count.
_BLANK = -1


@dataclass(frozen=True)
class DraftedJob:
    job: Job
    guesses: int

    @classmethod
    def of(cls, model: Model, job: Job, guesses: int | None) -> DraftedJob:
        """The client hears each pass's tokens, and says when it has enough."""
        guesses = DEFAULT_GUESSES if guesses is None else guesses
        if not isinstance(guesses, numbers.Integral):
            raise UsageError(f"guesses must be a whole number, not {guesses!r}.")
        drafted = cls(replace(job, streamed=True, stop_early=True), int(guesses))
        drafted.check(model)
        return drafted

    def check(self, model: Model) -> None:
        self.job.check(model)
        require_decoder(model)
        max_slots_with_gaps(model)  # Refuses a model that can have no gaps.
        if self.job.batch != 1:
            raise UsageError("A draft guesses for one prompt at a time. Give one, or leave the draft out.")
        if not 1 <= self.guesses <= MAX_GUESSES:
            raise UsageError(f"guesses must be from 1 to {MAX_GUESSES}, not {self.guesses}.")


class Pass(NamedTuple):
    """The client's secret input to one pass. All but `mask` have an entry for each token that the pass reads."""

    # The newest token, and then the guesses.
    ids: np.ndarray
    positions: np.ndarray
    # The guess at the token that follows each.
    following: np.ndarray
    # How many new tokens the text has up to and including each.
    made: np.ndarray
    # Which slots count, those of this pass included.
    mask: np.ndarray

    @classmethod
    def of(cls, counting: np.ndarray, made: list[int], guesses: list[int], *, width: int, slots: int) -> Pass:
        """`counting` is the mask of the slots in use, and `made` the new tokens, of which the cache lacks the last."""
        ids, following = np.zeros(width, np.int32), np.full(width, _BLANK, np.int32)
        ids[: len(guesses) + 1], following[: len(guesses)] = [made[-1], *guesses], guesses
        mask = np.pad(np.pad(counting, (0, width), constant_values=1), (slots - len(counting) - width, 0))
        offsets = np.arange(width, dtype=np.int32)
        return cls(ids, offsets + int(counting.sum()), following, offsets + len(made), mask.astype(np.int32))


class GuessChecker(Decoder):
    def __init__(self, model: Model, job: Job, guesses: int) -> None:
        super().__init__(model, job)
        self._guesses = guesses

    def slots(self, made: int) -> int:
        """The size of the cache for the first pass."""
        return doubled_slots(self.model, self.slots_used(0) + self.width(self.slots_used(0), made))

    def width(self, slots_used: int, passes: int) -> int:
        """How many tokens the next pass reads: it guesses while there is room even if no guess should ever hold."""
        later_passes = self.job.tokens - passes - 1
        has_room = slots_used + self._guesses + 1 + later_passes <= max_slots_with_gaps(self.model)
        return self._guesses + 1 if has_room else 1

    def check(self, weights: Weights, past: Past, given: Pass, noise: Noise | None) -> tuple[Array, Past]:
        """The tokens that count, followed by blanks, and the past with all that the pass has read."""
        width, slots = len(given.ids), len(given.mask)
        past = past.resized(slots - width)
        ids, mask, positions = jnp.asarray(given.ids[None]), given.mask[None], given.positions[None]
        logits, cache = self.model.backend.decode(weights, ids, mask, positions, Cache(past.keys_and_values, None))
        if past.ids is not None:
            ids = jnp.concatenate([past.ids, ids], 1)

        # To the constraints, each token of the pass ends a text of its own.
        causal = np.tri(width, slots, slots - width, np.int32)
        texts = Text(jnp.repeat(ids, width, 0), mask * causal, given.positions[:, None] + 1, given.made[:, None])
        tokens = self.choose(logits[0], texts, noise)
        breaks = (tokens != given.following).astype(np.int32) + self.is_end(tokens)
        counts = (breaks @ np.triu(np.ones((width, width), np.int32), 1) == 0).astype(np.int32)
        return _BLANK + counts * (tokens - _BLANK), Past(cache.past, None if past.ids is None else ids)


class GuessLoop(TokenLoop):
    """The other parties take each pass to have made one token, since they must not know better."""

    def __init__(
        self, shared: SharedModel, drafted: DraftedJob, request: Request, progress: Progress, guess: Guess
    ) -> None:
        self._checker, self._guess = GuessChecker(shared.model, drafted.job, drafted.guesses), guess
        super().__init__(shared, self._checker, request, progress)
        self._noises: list[Noise | None] = []

    def _continue(self, state: State, on_tokens: OnTokens | None) -> tuple[list[Any], Past]:
        session, request, job = self._shared.session, self._request, self._request.job
        prompt = [*([] if request.prefix is None else request.prefix.tolist()), *request.ids[request.mask > 0].tolist()]
        counting = np.pad(request.mask[0], (job.past, 0), constant_values=1)
        made, past, passes = self._revealed(state["token"]), past_of(state), 1
        while not self._has_enough(made, on_tokens) and passes < job.tokens:
            width = self._checker.width(len(counting), passes)
            slots = doubled_slots(self._shared.model, len(counting) + width)
            with self._setting_up():
                program = self._set_up_pass(width, slots)
                self._shared.wait(program, announce=self._announce)
                past = resize_shared(session, past, slots)
            self._announce("Generating")

            noises = [self._noise_for(len(made) + offset) for offset in range(width)]
            guesses = self._guess(prompt + made, noises[:-1]) if width > 1 else []
            given = Pass.of(counting, made, guesses[: job.tokens - len(made) - 1], width=width, slots=slots)
            tokens, past = program(past, *session.share((given, _stacked(noises))))
            new = self._revealed(tokens)
            made, passes = made + new, passes + 1
            counting = np.concatenate([counting, np.arange(width) < len(new)])
        return list(np.array(made)[:, None]), past

    def _revealed(self, tokens: Any) -> list[int]:
        values = self._shared.session.reveal(tokens)
        return [0] if values is None else values[values != _BLANK].tolist()

    def _has_enough(self, made: list[int], on_tokens: OnTokens | None) -> bool:
        self._made = len(made)
        is_full = self._made == self._request.job.tokens
        return self._stops(list(np.array(made)[:, None]), on_tokens, is_full=is_full)

    def _set_up_step(self, made: int) -> Executable:
        return self._set_up_pass(self._checker.width(self._checker.slots_used(0), made), self._checker.slots(made))

    def _set_up_pass(self, width: int, slots: int) -> Executable:
        checker = self._checker
        past = jax.eval_shape(lambda past: past.resized(slots), past_of(self._state_shapes))
        given = Pass.of(np.zeros(0, np.int32), [0], [], width=width, slots=slots)
        noise = _stacked([checker.noise(1, np.random.default_rng(0))] * width)
        key = "pass", program_key(checker)
        return self._shared.executable(key, checker.check, past, given, noise, announce=self._announce)

    def _noise(self) -> Any:
        return self._shared.session.share(self._noise_for(0))

    def _noise_for(self, made: int) -> Noise | None:
        """A token keeps its noise from pass to pass, and so is the one that steps would have sampled."""
        while len(self._noises) <= made:
            self._noises.append(self._checker.noise(self._request.temperature, self._random, self._request.top_p))
        return self._noises[made]


def _stacked(noises: list[Noise | None]) -> Noise | None:
    if noises[0] is None:
        return None
    return noises[0]._replace(gumbel=np.concatenate([noise.gumbel for noise in noises if noise]))
