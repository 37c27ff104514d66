"""The base of all plain, validated data that is stored or read from a user."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Spec(BaseModel):
    """A pydantic model that is immutable and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def with_defaults(self, **defaults: object) -> Self:
        """Returns a copy with these values in each of their fields that was not given, or was given as None."""
        given = {name for name in self.model_fields_set if getattr(self, name) is not None}
        return self.model_copy(update={name: value for name, value in defaults.items() if name not in given})
