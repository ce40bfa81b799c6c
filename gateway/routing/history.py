"""What a record says about one organ's tumours: which statement belongs to which, and when each
was treated."""

from datetime import date, timedelta
from enum import Enum, auto
from functools import cached_property

from gateway.fhir.chart import Chart, Diagnosis
from gateway.fhir.dates import When
from gateway.fhir.facts import Fact
from inference.values import Side

# A specimen's results are dated within this many days of its operation.
SPECIMEN_DAYS = 45
# With no operation on record, its pathology may be dated this long after it.
REPORT_DAYS = 14
EPISODE_DAYS = 365
SOME_TIME = When(date.min, date.max)


def start(fact: Fact) -> date:
    return (fact.when or SOME_TIME).first


class Belongs(Enum):
    YES = auto()
    NO = auto()
    WHICH_ORGAN = auto()
    WHICH_SIDE = auto()


class History:
    def __init__(self, chart: Chart, organ: str) -> None:
        self.chart, self.organ = chart, organ
        self.paired = chart.catalogue.organs[organ].paired
        self.diagnoses = [d for d in chart.diagnoses if organ in d.fact.site.organs]
        self.operations = chart.operations(organ)

    def diagnosed(self, side: Side | None) -> list[Diagnosis]:
        return [d for d in self.diagnoses if self._may_be(side, d.fact.site.sides)]

    def belongs(self, fact: Fact, side: Side | None, staging: bool = False) -> Belongs:
        """Where a statement names no organ, only a stage is taken to be of the one known cancer."""
        organs = fact.site.organs
        if organs and self.organ not in organs:
            return Belongs.NO
        if len(organs) > 1 and not self._only_the_bladders(organs):
            return Belongs.WHICH_ORGAN
        if not organs:
            # A report that never names the organ, or a specimen of another operation, is not its.
            foreign = any(source.quote for source in fact.sources) or any(
                _near(r, fact) for r in self.chart.resections
            )
            known = self.operated_near(fact) or (staging and self.diagnoses and not foreign)
            if self.other_cancers or not known:
                return Belongs.WHICH_ORGAN
        sides = self._sides_of(fact)
        if not self._may_be(side, sides):
            return Belongs.NO
        clear = not self.paired or len(sides or {side, *self.sides} - {None}) <= 1
        return Belongs.YES if clear else Belongs.WHICH_SIDE

    def operated_near(self, fact: Fact) -> list[Fact]:
        return [o for o in self.operations if _near(o, fact)]

    def sampled(self, fact: Fact) -> bool:
        """Whether it came through the urethra, where only radical surgery counts.

        Such a specimen is staged and worded like any other, so it is told by its date.
        """
        if not self.chart.catalogue.radical or self.organ not in ("bladder", "prostate"):
            return False
        when, samplings = fact.when or SOME_TIME, self._samplings
        days = [o.when.first for o in self.operations if o.when]
        if not days:
            for reported in (o.when.first for o in self._named_operations if o.when):
                since = [start(s) + timedelta(1) for s in samplings if start(s) < reported]
                days.append(max([reported - timedelta(REPORT_DAYS), *since]))
        if days:
            return when.last < min(days)
        return self.organ == "bladder" or any(_near(each, fact) for each in samplings)

    def treatment(self, side: Side | None) -> Fact | None:
        """The first sign that this side was treated. One that may be the other side's counts."""
        operations = self.operations + self.chart.past_operations(self.organ)
        signs = [o for o in operations if self._may_be(side, self._sides_of(o))]
        signs += [
            fact
            for fact in self._resections
            if self.belongs(fact, side, staging=True) in (Belongs.YES, Belongs.WHICH_SIDE)
        ]
        if dated := [sign for sign in signs if sign.when]:
            return min(dated, key=lambda sign: (sign.when or SOME_TIME).first)
        cancers = [d for d in self.diagnosed(side) if d.nature in ("malignant", "history")]
        if all(d.nature == "history" or d.condition.over for d in cancers):
            # The diagnosis is closed, and nothing says since when.
            signs += [Fact(d.fact.reading, None, d.fact.sources) for d in cancers]
        return next(iter(signs), None)

    def treated(self, side: Side | None) -> When | None:
        sign = self.treatment(side)
        return (sign.when or SOME_TIME) if sign else None

    def last_untreated(self, side: Side | None) -> date | None:
        """The last day that is safely before treatment. None if there was none, or it has no
        date."""
        sign = self.treatment(side)
        if sign is None or sign.when is None:
            return None
        return sign.when.first - timedelta(1 if self.operated_near(sign) else REPORT_DAYS)

    @cached_property
    def sides(self) -> set[Side]:
        """Those on which the record shows a tumour or an operation."""
        facts = [d.fact for d in self.diagnoses if d.nature != "refuted"] + self.operations
        facts += [fact for fact in self._resections if fact.site.organs == {self.organ}]
        return {side for fact in facts for side in fact.site.sides} if self.paired else set()

    @cached_property
    def _resections(self) -> list[Fact]:
        staged = [fact for fact in self.chart.facts("pt") if fact.site.specimen != "biopsy"]
        reports = [
            f for f in self.chart.specimens if f.site.specimen == "resection" and f.site.organs
        ]
        return [fact for fact in staged + reports if not self.sampled(fact)]

    @cached_property
    def _samplings(self) -> list[Fact]:
        return self.chart.samplings(self.organ)

    @cached_property
    def _named_operations(self) -> list[Fact]:
        return self.chart.named_operations(self.organ)

    def _only_the_bladders(self, organs: frozenset[str]) -> bool:
        """A man's cystectomy takes the prostate too, whether or not it has a tumour."""
        return (
            self.organ == "bladder"
            and organs == {"bladder", "prostate"}
            and not any("prostate" in d.fact.site.organs for d in self.chart.diagnoses)
        )

    @cached_property
    def other_cancers(self) -> bool:
        return any(
            d.nature in ("malignant", "history", "other_cancer", "mass")
            and self.organ not in d.fact.site.organs
            for d in self.chart.diagnoses
        )

    def _sides_of(self, fact: Fact) -> frozenset[Side]:
        """An operation and its specimen lend each other their side."""
        if fact.site.sides:
            return fact.site.sides
        near = self.operations + [f for f in self._resections if f.site.organs == {self.organ}]
        return frozenset(side for other in near if _near(other, fact) for side in other.site.sides)

    def _may_be(self, side: Side | None, stated: frozenset[Side]) -> bool:
        return not (self.paired and side and stated) or side in stated


def _near(one: Fact, other: Fact) -> bool:
    return bool(one.when and other.when and one.when.near(other.when, SPECIMEN_DAYS))
