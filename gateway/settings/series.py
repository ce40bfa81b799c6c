"""A route's `series` rules: values to compare, never code."""

from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gateway.settings.fields import Section, listed

MAX_PATTERN = 128
UNKNOWN = "unknown"
Phase = Literal["unenhanced", "arterial", "venous", "nephrographic", "delayed"]
Orientation = Literal["axial", "coronal", "sagittal", "oblique"]


def matches(value: str, pattern: str) -> bool:
    """Only * and ? are special. `fnmatch` never goes back over a *, so no pattern is slow."""
    return fnmatchcase(value.upper(), pattern.upper().replace("[", "[[]"))


def _pattern(text: str) -> str:
    if text.startswith(("^", ".*", "(?")) or text.endswith("$") or "|" in text:
        raise ValueError("this is no regular expression: use * and ?, and a list for alternatives")
    return text


def _ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("give the lower bound first")
    return bounds


def _answers(value: Any) -> Any:
    return [("yes" if one else "no") if isinstance(one, bool) else one for one in listed(value)]


_T = TypeVar("_T")
_Some = Annotated[tuple[_T, ...], BeforeValidator(listed), Field(min_length=1)]
_Pattern = Annotated[str, Field(min_length=1, max_length=MAX_PATTERN), AfterValidator(_pattern)]
_Bound = Annotated[float, Field(ge=0, strict=True)]
_Range = Annotated[tuple[_Bound, _Bound], AfterValidator(_ascending)]


class SeriesRule(Section):
    """A series meets a rule if it meets every key that the rule has."""

    modality: _Some[Literal["CT", "MR", "US"]] | None = None
    body_part: _Some[_Pattern] | None = None
    image_type: _Some[_Pattern] | None = None
    not_image_type: _Some[_Pattern] | None = None
    description: _Some[_Pattern] | None = None
    not_description: _Some[_Pattern] | None = None
    orientation: _Some[Orientation] | None = None
    thickness_mm: _Range | None = None
    spacing_mm: _Range | None = None
    contrast: (
        Annotated[_Some[Literal["yes", "no", "unknown"]], BeforeValidator(_answers)] | None
    ) = None
    contrast_agent: _Some[_Pattern] | None = None
    phase: _Some[Literal[Phase, "unknown"]] | None = None
    delay_s: _Range | None = None
    echo_ms: _Range | None = None
    volume: Annotated[int, Field(strict=True)] | None = None

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.volume == 0:
            raise ValueError("volume counts from 1, or from -1 for the last")
        for key in ("image_type", "description"):
            if both := set(getattr(self, key) or ()) & set(getattr(self, f"not_{key}") or ()):
                raise ValueError(f"{min(both)!r} is in both {key} and not_{key}")
        possible = set(self.contrast or ("yes", "no", UNKNOWN))
        if self.phase:
            implied = {"unenhanced": {"no"}, UNKNOWN: {"yes", UNKNOWN}}
            possible &= {answer for one in self.phase for answer in implied.get(one, {"yes"})}
        if self.contrast_agent and UNKNOWN not in self.contrast_agent:
            possible &= {"yes"}
        if not possible:
            raise ValueError("contrast, contrast_agent and phase contradict each other")
        if self.echo_ms and "MR" not in (self.modality or ("MR",)):
            raise ValueError("only MR has an echo time")
        return self
