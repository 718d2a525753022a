"""What requests may hold. A parameter that we cannot honour is refused by name, unless its value asks for nothing."""

from __future__ import annotations

import json
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic
from pydantic import Field

from mpc_approx.inference.endpoint.problems import Problem

MAX_CHOICES = 16
MAX_INPUTS = 256

Stop = Annotated[str, Field(min_length=1, max_length=256)]
B = TypeVar("B", bound="Body")


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)


class Body(_Strict):
    # OpenAI's parameters that we lack, each with the values that leave a result as it is.
    NEUTRAL: ClassVar[dict[str, tuple[Any, ...]]] = {}

    model: str | None = None
    # These only label a request for the provider, so there is nothing to do for them.
    user: str | None = None
    metadata: dict[str, str] | None = None


class StreamOptions(_Strict):
    include_usage: bool = False


class Writing(Body):
    """What completions and chat completions have in common. `top_k` is our own."""

    NEUTRAL = {"frequency_penalty": (0,), "presence_penalty": (0,), "logit_bias": ({},)}

    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=0)
    seed: int | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Stop | Annotated[list[Stop], Field(max_length=4)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class Completion(Writing):
    NEUTRAL = Writing.NEUTRAL | {"best_of": (1,), "echo": (False,), "suffix": ("",)}

    prompt: str | Annotated[list[str], Field(min_length=1, max_length=MAX_CHOICES)]


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_empty_fields(cls, fields: Any) -> Any:
        """Callers send our replies back as their library parsed them, with fields such as `tool_calls` empty."""
        return (
            {key: value for key, value in fields.items() if value not in (None, [])} if type(fields) is dict else fields
        )

    def for_template(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class ChatCompletion(Writing):
    NEUTRAL = Writing.NEUTRAL | {
        "logprobs": (False,),
        "modalities": (["text"],),
        "response_format": ({"type": "text"},),
        "store": (False,),
        "tool_choice": ("none",),
        "tools": ([],),
    }

    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)


class Embeddings(Body):
    input: str | Annotated[list[str], Field(min_length=1, max_length=MAX_INPUTS)]
    encoding_format: Literal["float", "base64"] = "float"


class Task(Body):
    inputs: list[str | list[str] | dict[str, str]] = Field(min_length=1, max_length=MAX_INPUTS)
    parameters: dict[str, bool | int | float | str | None] = {}


def parse(kind: type[B], content: bytes) -> B:
    """The checked body. A null stands for a parameter that is left out."""
    try:
        fields = json.loads(content)
        json.dumps(fields, ensure_ascii=False).encode()  # JSON's escapes can spell halves of characters.
    except (ValueError, RecursionError):
        raise Problem(400, "The body is not valid JSON in UTF-8.") from None
    if not isinstance(fields, dict):
        raise Problem(400, "The body must be a JSON object.")
    asked = {name: value for name, value in fields.items() if value not in (None, *kind.NEUTRAL.get(name, ()))}
    try:
        return kind.model_validate(asked)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
    parameter = str(first["loc"][0])
    if first["type"] == "extra_forbidden":
        message = f"mpc-approx cannot honour the parameter {'.'.join(map(str, first['loc']))!r}. Leave it out."
        raise Problem(400, message, parameter=parameter, code="unsupported_parameter")
    raise Problem(400, f"The parameter {parameter!r} is wrong: {first['msg']}.", parameter=parameter)
