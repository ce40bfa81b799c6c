"""The features on which a model's population is decided: nature, timing, spread and exclusions."""

from dataclasses import dataclass
from datetime import date, timedelta

from gateway.fhir.dates import When
from gateway.fhir.diagnoses import is_the_patients
from gateway.fhir.facts import Fact
from gateway.routing import spread
from gateway.routing.history import EPISODE_DAYS, SOME_TIME, SPECIMEN_DAYS, Belongs, start
from gateway.routing.lesions import Lesions
from gateway.routing.selection import Answer, Doubt, Episode, answer
from inference.terms import Input
from inference.values import Feature, Side

# A diagnosis made later than this after a scan is not what the scan showed.
DIAGNOSIS_DAYS = 180
FEATURES = ("tumour", "timing", "metastases", "exclusion")


@dataclass(frozen=True)
class Population:
    """`seen` holds the lesions of both sides on the anchor's study."""

    episode: Episode
    seen: Lesions

    def tumour(self, spec: Input | None = None) -> Feature | Doubt:
        """Histology outranks a stage, a stage the diagnoses, and those a reader's label."""
        episode, history = self.episode, self.episode.history
        horizon = episode.day + timedelta(EPISODE_DAYS)
        diagnoses = history.diagnosed(episode.side)
        treated = episode.treated
        if not (treated and treated.first <= horizon):
            diagnoses = [
                d for d in diagnoses if start(d.fact) <= episode.day + timedelta(DIAGNOSIS_DAYS)
            ]
        if broken := [d.fact for d in diagnoses if d.fact.reading.problem]:
            return answer(broken[0])
        if histology := self._unread_resection(horizon) or self._histology(horizon):
            return histology

        def first(*natures: str) -> Fact | None:
            return next((d.fact for d in diagnoses if d.nature in natures), None)

        malignant, benign = first("malignant", "history"), first("benign")
        if other := first("other_cancer"):
            return answer(other.valued("other_cancer"))
        staged = [
            f
            for f in self._own("pt", horizon, staging=True)
            if f.reading.value not in (None, "TX", "T0")
        ]
        if malignant and benign and not staged and start(benign) >= start(malignant):
            return Doubt(f"{malignant.origin} says malignant, and {benign.origin} says benign")
        if known := malignant or next(iter(staged), None):
            return answer(known.valued("malignant"))
        lesions = self.seen.on(episode.side)
        sources = [o.source for o in lesions.outlines] or [mark.source for mark in lesions.marks]
        mass = first("mass")
        if cleared := benign or ((mass or sources) and first("refuted")):
            return answer(cleared.valued("benign"))
        if mass:
            return answer(mass.valued("suspected"))
        return Feature(value="suspected" if sources else "none", sources=tuple(sources[:1]))

    def _own(self, name: str, horizon: date, staging: bool = False) -> list[Fact]:
        history, side = self.episode.history, self.episode.side
        earliest = self.episode.day - timedelta(EPISODE_DAYS)
        return [
            fact
            for fact in history.chart.facts(name)
            if history.belongs(fact, side, staging) is Belongs.YES
            and (fact.when or SOME_TIME).overlaps(earliest, horizon)
        ]

    def _unread_resection(self, horizon: date) -> Answer:
        """A resection's report that gives neither type nor stage may have found no cancer."""
        history, episode = self.episode.history, self.episode
        for report in history.chart.specimens:
            resected = report.site.specimen == "resection" or (
                not report.site.specimen and history.operated_near(report)
            )
            if report.provisional or not resected or not episode.day < start(report) <= horizon:
                continue
            told = (*self._own("histology", horizon), *self._own("pt", horizon, staging=True))
            if history.belongs(report, episode.side) is Belongs.YES and not any(
                fact.site.specimen != "biopsy"
                and fact.when
                and report.when
                and fact.when.near(report.when, SPECIMEN_DAYS)
                for fact in told
            ):
                return answer(
                    report.doubted("the resection's report gives no type or stage that can be read")
                )
        return None

    def _histology(self, horizon: date) -> Answer:
        history, treated = self.episode.history, self.episode.treated
        facts = self._own("histology", horizon)
        final = [
            f
            for f in facts
            if f.site.specimen != "biopsy" and treated and start(f) >= treated.first
        ]
        facts = final or facts
        accepted = history.chart.catalogue.organs[history.organ].histologies
        cancers = [fact for fact in facts if fact.reading.value not in (None, "benign")]
        if other := [fact for fact in cancers if accepted and fact.reading.value not in accepted]:
            return answer(other[0].valued("other_cancer"))
        if cancers:
            return answer(cancers[0].valued("malignant"))
        if unclear := [fact for fact in facts if fact.reading.problem]:
            return answer(unclear[0])
        if not facts:
            return None
        staged = self._own("pt", horizon, staging=True)
        if final and staged:
            return Doubt(f"{facts[0].origin} says benign, and {staged[0].origin} gives a stage")
        # A biopsy can miss, so a later cancer diagnosis outranks a benign one.
        later = [d.fact for d in history.diagnosed(self.episode.side) if d.nature == "malignant"]
        if not final and any(start(fact) > start(facts[0]) for fact in (*later, *staged)):
            return None
        return answer(facts[0].valued("benign"))

    def timing(self, spec: Input | None = None) -> Feature | Doubt:
        """A scan on the day of surgery is not known to be from before it."""
        episode = self.episode
        sign = episode.history.treatment(episode.side)
        chart = episode.history.chart
        broken = [
            chart.unread(p) for p in chart.record.procedures if p.stands and "code" in p.malformed
        ]
        if broken := broken + [o for o in episode.history.operations if o.reading.problem]:
            return answer(broken[0])
        if sign and start(sign) <= episode.day:
            return Feature(value="after_treatment", sources=sign.sources)
        return Feature(value="before_treatment")

    def metastases(self, spec: Input) -> Answer:
        return spread.metastases(self.episode, spec)

    def exclusion(self, spec: Input | None = None) -> Answer:
        episode, history = self.episode, self.episode.history
        chart, catalogue = history.chart, history.chart.catalogue
        for condition in chart.record.conditions:
            own = condition.stands and is_the_patients(catalogue, condition)
            if (
                own
                and not condition.provisional
                and catalogue.has(f"{history.organ}.hereditary", condition.code)
            ):
                return Feature(value="hereditary", sources=(chart.source(condition),))
        if earlier := [
            d.fact
            for d in history.diagnoses
            if d.nature == "history" and start(d.fact) <= episode.day
        ]:
            return answer(earlier[0].valued("metachronous"))
        if history.paired and episode.side and (other := self._other_side()):
            return other
        treated = episode.treated or When(date.max, date.max)
        therapies = [f for f in self._own("pt", date.max, staging=True) if f.reading.after_therapy]
        therapies += [
            fact
            for fact in chart.therapies
            if episode.day - timedelta(EPISODE_DAYS) <= start(fact) < treated.first
            and (
                history.organ in fact.site.organs or not (fact.site.organs or history.other_cancers)
            )
        ]
        return answer(therapies[0].valued("neoadjuvant")) if therapies else None

    def _other_side(self) -> Answer:
        history, day = self.episode.history, self.episode.day
        side: Side = "left" if self.episode.side == "right" else "right"
        seen = Lesions(
            [mark for mark in self.seen.marks if mark.side == side],
            [outline for outline in self.seen.outlines if outline.side == side],
        )
        treated = history.treated(side) if side in history.sides else None
        if treated and treated.first <= day:
            cancers = [
                d.fact for d in history.diagnosed(side) if d.nature in ("malignant", "history")
            ]
            cancers += [
                f
                for f in history.chart.facts("pt")
                if history.belongs(f, side, True) is Belongs.YES
            ]
            return answer(cancers[0].valued("metachronous")) if cancers else None
        named = [d for d in history.diagnoses if side in d.fact.site.sides]
        if not seen.sides and not any(
            start(d.fact) <= self.episode.synchronous_until for d in named
        ):
            return None
        nature = Population(Episode(history, side, day), seen).tumour()
        if isinstance(nature, Doubt):
            return nature
        harmless = nature.value in ("benign", "none")
        return None if harmless else Feature(value="bilateral", sources=nature.sources)
