"""Which of TCGA's urological cohorts a tumour would belong to, or why it is in none."""

import re

from gateway.routing.history import Belongs, start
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
    `pretreated`."""
    episode, history, tumour = about.episode, about.episode.history, about.tumour()
    if isinstance(tumour, Doubt) or tumour.value != "malignant":
        return tumour
    if history.organ not in _COHORTS:
        return Feature(value="other_cancer", sources=tumour.sources)
    stage = episode.choose(history.chart.facts("pt"), spec, "specimen", staging=True)
    kind = episode.choose(history.chart.facts("histology"), spec, "specimen")
    if isinstance(stage, Doubt):
        return stage
    if isinstance(kind, Doubt):
        return kind
    if stage is None or (history.operations and not history.radical_operations):
        return Feature(value="unresected")
    name, histology = _COHORTS[history.organ]
    if kind and kind.value != histology:
        return Feature(value="other_type", sources=kind.sources)
    if kind is None:
        # Nearly all cancers of the other two organs are of the cohort's type.
        if name == "KIRC":
            return Feature(value="untyped")
        episode.notes.append(f"No histology is on record; it is taken to be {histology}")
    if name == "BLCA" and (other := _bladder(about)):
        return other
    return Feature(value=name, sources=(*stage.sources, *(kind.sources if kind else ())))


def _bladder(about: Population) -> Answer:
    """The first resection is through the urethra, and drugs may come between it and the second."""
    history, treated = about.episode.history, about.episode.treated
    stages = [
        fact
        for name in ("pt", "ct")
        for fact in history.chart.facts(name)
        if history.belongs(fact, None, staging=True) is Belongs.YES
    ]
    if not any(_INVADES_MUSCLE.match(str(fact.reading.value)) for fact in stages):
        return Feature(value="superficial", sources=stages[0].sources)
    removed = min(map(start, history.radical_operations), default=None)
    for therapy in history.chart.therapies if treated and removed else ():
        elsewhere = therapy.site.organs and history.organ not in therapy.site.organs
        if treated and removed and treated.first <= start(therapy) < removed and not elsewhere:
            return answer(therapy.valued("pretreated"))
    return None
