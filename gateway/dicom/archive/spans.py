"""A stretch of study dates and times that a query can name, and that can be halved."""

from dataclasses import dataclass
from datetime import date
from typing import Self

from pydicom import Dataset

from gateway.dicom.headers import day, text

_DAY_S = 86400


@dataclass(frozen=True)
class Span:
    """Whole days, or part of one day. Both ends are included, and count seconds."""

    first: int
    last: int

    @classmethod
    def of(cls, first: date, last: date) -> Self:
        return cls(first.toordinal() * _DAY_S, (last.toordinal() + 1) * _DAY_S - 1)

    @property
    def days(self) -> int:
        """How many come after the first."""
        return self.last // _DAY_S - self.first // _DAY_S

    @property
    def halves(self) -> list["Span"]:
        seconds = self.last - self.first + 1
        later = self.first + ((self.days + 1) // 2 * _DAY_S if self.days else seconds // 2)
        return [Span(self.first, later - 1), Span(later, self.last)] if seconds > 1 else []

    @property
    def keys(self) -> dict[str, str]:
        first, last = (date.fromordinal(end // _DAY_S) for end in (self.first, self.last))
        keys = {"StudyDate": f"{first:%Y%m%d}-{last:%Y%m%d}"}
        if self.last - self.first < _DAY_S - 1:
            keys["StudyTime"] = f"{_start(self.first)}-{_clock(self.last)}.999999"
        return keys

    def holds(self, match: Dataset) -> bool:
        when, time = day(text(match, "StudyDate")), text(match, "StudyTime").replace(":", "")
        dated = when and self.first // _DAY_S <= when.toordinal() <= self.last // _DAY_S
        timed = time and _clock(self.first) <= time[:6].ljust(6, "0") <= _clock(self.last)
        return bool(dated and (timed or "StudyTime" not in self.keys))


def _start(second: int) -> str:
    """Archives compare times as text, by which 0900 comes before 090000."""
    return _clock(second).removesuffix("00").removesuffix("00")


def _clock(second: int) -> str:
    return f"{second // 3600 % 24:02}{second // 60 % 60:02}{second % 60:02}"
