"""What the operator of an endpoint chooses."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    """The limits and defaults of all requests.

    Attributes:
      name: what requests call the model.
      api_key: what they must show as a bearer token. Without one, only requests to a loopback name are answered.
      max_bytes, max_tokens: the most in a request's body, and the most new tokens that it may ask for.
      pad_to: the least length to which texts are padded. Longer ones go to the next power of two.
      stop_early: whether to stop once a text has ended, which tells the other parties when that was.
      ignore: settings of generation_config.json to go on without.
    """

    name: str
    api_key: str = field(default="", repr=False)
    max_bytes: int = 2**20
    max_tokens: int = 256
    pad_to: int = 16
    stop_early: bool = False
    ignore: tuple[str, ...] = ()

    def padded_length(self, length: int, room: int) -> int:
        """One of a few lengths, so that new texts rarely compile and show only a rough length."""
        return max(length, min(max(self.pad_to, 1 << (length - 1).bit_length()), room))
