"""A route's `fetch` section."""

from datetime import timedelta
from typing import Self

from pydantic import Field, model_validator

from gateway.settings.fields import Duration, Name, Section


class Fetch(Section):
    """`priors` reaches back from a case's anchor, and `slides` to either side of it."""

    peer: Name | None = None
    priors: Duration | None = None
    slides: Duration | None = None
    # Where slides are kept in an archive of their own.
    slides_peer: Name | None = None
    max_studies: int = Field(5, ge=1, le=100, strict=True)
    every: Duration = Field("1d", ge=timedelta(seconds=1))  # type: ignore[assignment]

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if (self.priors and not self.peer) or (self.slides and not (self.slides_peer or self.peer)):
            raise ValueError("name the peer to fetch from")
        if (self.peer and not (self.priors or self.slides)) or (
            self.slides_peer and not self.slides
        ):
            raise ValueError('say what to fetch, such as priors = "730d" or slides = "180d"')
        return self
