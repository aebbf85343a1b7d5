"""What requests hold."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

MOST_RESPONSES = 4096

Id = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=200),
    Field(coerce_numbers_to_str=True),
]
QuestionId = Annotated[str, StringConstraints(pattern="^[0-9a-f]{32}$")]
Text = str | list[dict[str, Any]]


class _Strict(BaseModel):
    """A misspelt field is refused, or `anotator` would silently score for the population."""

    model_config = ConfigDict(extra="forbid")


class Audience(_Strict):
    annotator: Id | None = Field(None, description="score for this person")
    member: Id | None = Field(None, description="or for this cluster or axis")
    alpha: float | None = Field(
        None, description='or for all members: "-inf" for the worst off, 0 for the mean'
    )


class Responses(Audience):
    prompt: Text = Field(description="text, or a list of chat messages")
    responses: list[Text] = Field(min_length=1, max_length=MOST_RESPONSES)


class TrainerOptions(Audience):
    key: str = Field("", description="the scoring key, in place of the owner's token")


class Queries(BaseModel):
    query: list[str] = Field(min_length=1, max_length=MOST_RESPONSES, description="prompt and response")
    prompts: list[str]


class Invitation(_Strict):
    annotator: Id


class Undoing(_Strict):
    question: QuestionId = Field(description="the question's id")


class Answering(Undoing):
    choice: Literal["a", "b", "tie", "skip"]
