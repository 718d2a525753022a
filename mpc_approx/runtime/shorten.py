"""SPU parses a program at every run, which takes a tenth of a decoding step. This makes the text quicker to parse."""

from __future__ import annotations

import math
import re

_TYPE = re.compile(r"tensor<(?:\d+x)*(?:!pphlo\.secret<\w+>|\w+)>")
_FREE = re.compile(r"^ *pphlo\.free %[\w#]+ : tensor<((?:\d+x)*).*\n", re.MULTILINE)
# Arrays of at most this many elements may as well live until their loop turn or the program ends.
_SMALL = 256


def shortened(code: str) -> str:
    """The same computation, with a short name for each type and no steps that free small arrays."""

    def free(step: re.Match[str]) -> str:
        return step[0] if math.prod(map(int, step[1].split("x")[:-1])) > _SMALL else ""

    names: dict[str, str] = {}
    body = _TYPE.sub(lambda type: names.setdefault(type[0], f"!t{len(names)}"), _FREE.sub(free, code))
    return "".join(f"{name} = {type}\n" for type, name in names.items()) + body
