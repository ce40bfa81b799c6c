"""An episode's mutations or expression, as a number for each gene."""

from gateway import spreadsheets
from gateway.fhir import genomics
from gateway.routing.selection import Answer, Doubt, Episode
from inference.terms import MUTATIONS, Input
from inference.values import Feature, Source

FEATURES = (MUTATIONS, "expression")


def mutations(episode: Episode, spec: Input) -> Answer:
    """A gene that was not tested, or whose result is in doubt, is left out."""
    chart, states, sources = episode.history.chart, {}, dict[Source, None]()
    for gene in (spec.panel and spec.panel.genes) or genomics.genes(chart):
        found = episode.choose(genomics.mutation(chart, gene), spec, "tumour", staging=True)
        if isinstance(found, Doubt):
            episode.notes.append(f"{spec.label}: a result was not used: {found.reason}")
        elif found:
            states[gene] = float(found.value == genomics.MUTATED)
            sources |= dict.fromkeys(found.sources)
    return Feature(value=states, sources=tuple(sources)) if states else None


def expression(episode: Episode, spec: Input) -> Answer:
    """The newest profile, whole: genes from two specimens are never mixed."""
    profiles = genomics.profiles(episode.history.chart, spec.unit)
    found = episode.choose([profile.fact for profile in profiles], spec, "tumour", staging=True)
    if not isinstance(found, Feature):
        return found
    cells = next(p.cells for p in profiles if p.fact.reading.value == found.value)
    values = {}
    for gene in (spec.panel and spec.panel.genes) or cells:
        try:
            numbers = {spreadsheets.number(cell) for cell in cells.get(gene, ())}
        except ValueError as error:
            return Doubt(f"{gene}: {error} ({found.sources[0].reference})")
        if len(numbers) > 1:
            return Doubt(f"{gene} has two values ({found.sources[0].reference})")
        if numbers:
            values[gene] = numbers.pop()
    return Feature(value=values, sources=found.sources)
