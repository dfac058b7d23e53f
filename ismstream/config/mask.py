"""An entry of a source's `mask`: what takes the place of a private column's values."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ismstream.config.values import AnyCase, Section


class Mask(Section):
    method: Annotated[Literal["hash", "null"], AnyCase] | None = None
    """A keyed hash of each value, or NULL. The word alone is short for this."""
    constant: str | None = None
    """One value for all. An empty one is 0 in a column of numbers, and false in a boolean one."""
    keep_last: int | None = Field(default=None, ge=1, le=1000)
    """How many characters stay at the end. Each other one becomes `*`."""

    @classmethod
    def from_short_form(cls, value: Any) -> Any:
        if str(value).strip().lower() not in ("hash", "null", "none"):
            raise ValueError("write hash, null, {constant: TEXT} or {keep_last: N}")
        return {"method": "hash" if str(value).strip().lower() == "hash" else "null"}

    @model_validator(mode="after")
    def _is_one(self) -> Self:
        if sum(value is not None for value in (self.method, self.constant, self.keep_last)) != 1:
            raise ValueError("give one of method, constant and keep_last")
        return self
