"""Which of TCGA's urological cohorts a tumour would belong to, or why it is in none."""

import re

from gateway.routing.history import Belongs, History, start
from gateway.routing.population import Population
from gateway.routing.selection import Answer, Doubt, answer
from inference.terms import Input
from inference.values import Feature

FEATURE = "tcga_cohort"
# The cohort, and its histology.
_COHORTS = {
    "kidney": ("KIRC", "clear_cell_rcc"),
    "bladder": ("BLCA", "urothelial"),
    "prostate": ("PRAD", "adenocarcinoma"),
}
_INVADES_MUSCLE = re.compile(r"T[2-4]")


def cohort(about: Population, spec: Input) -> Answer:
    """Otherwise the tumour's nature, `unresected`, `untyped`, `other_type`, `superficial` or
    `irradiated`. It leaves the stage's own value to its input, which an operator can supply."""
    episode, history, tumour = about.episode, about.episode.history, about.tumour()
    if isinstance(tumour, Doubt) or tumour.value != "malignant":
        return tumour
    if history.organ not in _COHORTS:
        return Feature(value="other_cancer", sources=tumour.sources)
    if (surgery := history.treatment(episode.side)) is None or surgery.when is None:
        return Feature(value="unresected")
    chart = history.chart
    if any(
        p.reference == surgery.origin and chart.catalogue.has("ablation", p.code)
        for p in chart.record.procedures
    ):
        return Feature(value="unresected", sources=surgery.sources)
    name, histology = _COHORTS[history.organ]
    kind = episode.choose(history.chart.facts("histology"), spec, "specimen")
    if isinstance(kind, Doubt):
        return kind
    if kind and kind.value != histology:
        return Feature(value="other_type", sources=kind.sources)
    if kind is None:
        # Nearly all cancers of the other two organs are of the cohort's type.
        if name == "KIRC":
            return Feature(value="untyped")
        episode.notes.append(f"No histology is on record; it is taken to be {histology}")
    if name == "BLCA" and not _invades_muscle(history):
        return Feature(value="superficial")
    # Surgery years after radiation is salvage, which no window around it would show.
    for course in history.chart.facts("radiotherapy"):
        organs = course.site.organs
        # A course with no known site is seldom the kidney's, which is hardly ever irradiated.
        unplaced = not (organs or history.other_cancers or name == "KIRC")
        if start(course) < start(surgery) and (history.organ in organs or unplaced):
            return answer(course.valued("irradiated"))
    return Feature(value=name, sources=(*surgery.sources, *(kind.sources if kind else ())))


def _invades_muscle(history: History) -> bool:
    """In any specimen: the cystectomy may find less than the resection before it did."""
    return any(
        _INVADES_MUSCLE.match(str(fact.reading.value))
        and history.belongs(fact, None, True) is Belongs.YES
        for name in ("pt", "ct")
        for fact in history.chart.facts(name)
    )
