"""Mutations from HL7 genomics Observations, and expression from a declared table or attachment."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from gateway import spreadsheets
from gateway.errors import Outage, UsageError
from gateway.fhir.chart import Chart
from gateway.fhir.dates import When
from gateway.fhir.elements import Attachment, Concept, Observation
from gateway.fhir.facts import ELSEWHERE, Fact, Reading, Site
from gateway.fhir.record import is_expression
from gateway.fhir.sequenced import tumour_tested
from inference.terms import gene_symbol
from inference.values import Source

MUTATED, WILD_TYPE = "mutated", "wild_type"
_ABOUT = ("patient_id", "date", "site")
_GENE = "48018-6"
_PRESENT, _ABSENT, _SOURCE_CLASS = "LA9633-4", "LA9634-2", "48002-0"
# Benign and likely benign; synonymous, intronic, and in the 5' or 3' untranslated region.
_HARMLESS = {"LA6675-8", "LA26334-5", "SO:0001819", "SO:0001627", "SO:0001623", "SO:0001624"}
_IN_POPULATION, _IN_SAMPLE = "92821-8", "81258-6"
# A variant is a polymorphism from the first frequency up, and a likely artefact under the second.
_COMMON, _FAINT = 0.01, 0.02
_COPY_NUMBER = {"SO:0001742", "SO:0001743", "SO:0001019"}
# The HGVS forms and the variant identifier.
_NAMES_A_VARIANT = {"48004-6", "48005-3", "81290-9", "81252-9"}


def mutation(chart: Chart, gene: str) -> list[Fact]:
    """Wild type needs the gene to be listed as studied. A gene that was not tested has no fact."""
    catalogue = chart.catalogue
    sites = {
        o.reference: site
        for o in chart.record.observations
        if o.stands
        and catalogue.which(("variant", "region_studied", "implication"), o.code)
        and (site := tumour_tested(chart, o, _values(o, _SOURCE_CLASS)))
    }
    observations = [o for o in chart.record.observations if o.reference in sites]
    harmless = {
        source.target
        for each in observations
        if catalogue.coded("implication", each.code) and _answers(each) & _HARMLESS
        for source in each.derived_from
    }
    variants = [o for o in observations if catalogue.coded("variant", o.code)]
    regions = [o for o in observations if catalogue.coded("region_studied", o.code)]
    genes = [concept for o in variants + regions for concept in _values(o, _GENE)]
    symbols = {_hgnc(c.code): c.display.upper() for g in genes for c in g.coding if c.display}

    def names(observation: Observation) -> set[str]:
        """A gene known only by its number might be this one, and shows as ''."""
        concepts = _values(observation, _GENE)
        found = {symbols.get(_hgnc(c.code), "") for g in concepts for c in g.coding}
        worded = {phrase.upper() for concept in concepts for phrase in concept.phrases}
        return (found - {""} if worded else found or {""}) | worded

    hits: list[Fact] = []
    studied = [o for o in regions if gene.upper() in names(o)]
    for variant in variants:
        result = (variant.value_codeable_concept or Concept()).codes
        ignored = (
            _answers(variant) & {*_HARMLESS, *_COPY_NUMBER}
            or variant.reference in harmless
            or _is_noise(variant)
        )
        if ignored or not names(variant) & {gene.upper(), ""}:
            continue
        if _ABSENT in result:
            # One named variant being absent says nothing of the rest of the gene.
            if "" not in names(variant) and not any(
                p.code.codes & _NAMES_A_VARIANT for p in variant.component
            ):
                studied.append(variant)
        elif _PRESENT in result and gene.upper() in names(variant):
            hits.append(chart.fact(variant, Reading(MUTATED), sites[variant.reference]))
        else:
            doubt = Reading(problem="a variant has no call, or names no gene")
            hits.append(chart.fact(variant, doubt, sites[variant.reference]))
    certain = [fact for fact in hits if not fact.reading.problem]
    clear = [chart.fact(o, Reading(WILD_TYPE), sites[o.reference]) for o in studied]
    hits = certain or hits
    # A variant overrides "studied" unless the two are plainly about different tumours.
    return hits + [fact for fact in clear if all(_apart(fact.site, hit.site) for hit in hits)]


def genes(chart: Chart) -> list[str]:
    """Every gene that the record names."""
    concepts = (c for o in chart.record.observations if o.stands for c in _values(o, _GENE))
    return sorted({gene_symbol(phrase) for concept in concepts for phrase in concept.phrases})


def _answers(observation: Observation) -> set[str]:
    said = (part.value_codeable_concept or Concept() for part in observation.component)
    return {code for concept in said for code in concept.codes}


def _is_noise(variant: Observation) -> bool:
    for part in variant.component:
        quantity = part.value_quantity
        if quantity and quantity.value is not None and not quantity.comparator:
            percent = "%" in (quantity.code, quantity.unit)
            share = float(quantity.value) / (100 if percent else 1)
            # With no unit, 0.5 may be a percentage, and is then no polymorphism.
            common = _IN_POPULATION in part.code.codes and (percent or quantity.code == "1")
            if (common and share >= _COMMON) or (
                _IN_SAMPLE in part.code.codes and 0 < share < _FAINT
            ):
                return True
    return False


def _apart(one: Site, other: Site) -> bool:
    return bool(one.organs and other.organs and one.organs.isdisjoint(other.organs))


def _values(observation: Observation, code: str) -> list[Concept]:
    parts = (part for part in observation.component if code in part.code.codes)
    return [part.value_codeable_concept for part in parts if part.value_codeable_concept]


def _hgnc(code: str) -> str:
    return code.removeprefix("HGNC:")


@dataclass(frozen=True)
class Profile:
    """One specimen's expression, as written, by gene. Equal profiles have equal readings."""

    fact: Fact
    cells: dict[str, list[str]]


def profiles(chart: Chart, scale: str | None) -> list[Profile]:
    declared = chart.catalogue.site.expression
    if declared is None:
        return []
    found = list(_tabled(chart, declared.table) if declared.table else _attached(chart))
    if declared.scale.casefold() != (scale or "").casefold():
        wrong = f"it is on the {declared.scale} scale, and the model takes {scale}"
        return [Profile(each.fact.doubted(wrong), each.cells) for each in found]
    return found


def expression(chart: Chart, gene: str, scale: str | None) -> list[Fact]:
    facts = []
    for each in profiles(chart, scale):
        cells = each.cells.get(gene_symbol(gene), [])
        if not each.fact.reading.problem:
            facts += [replace(each.fact, reading=_number(cell)) for cell in cells]
        elif cells or not each.cells:
            facts.append(each.fact)
    return facts


def _number(text: str) -> Reading:
    try:
        return Reading(spreadsheets.number(text))
    except ValueError as error:
        return Reading(problem=str(error))


def _named(cells: dict[str, list[str]]) -> Reading:
    return Reading(
        f"profile {hashlib.sha256(repr(sorted(cells.items())).encode()).hexdigest()[:12]}"
    )


def _attached(chart: Chart) -> Iterator[Profile]:
    for report in chart.record.reports:
        if not is_expression(report, chart.catalogue):
            continue
        said = [Concept(text=specimen.display) for specimen in report.specimen]
        site = Site(frozenset(chart.catalogue.organs_in(*said)), chart.catalogue.sides(*said))
        for attachment in report.presented_form:
            try:
                cells = _by_gene(attachment.data)
                yield Profile(chart.fact(report, _named(cells), site), cells)
            except (UsageError, ValueError) as error:
                yield Profile(chart.fact(report, Reading(problem=str(error)), site), {})


@lru_cache(maxsize=8)
def _by_gene(data: str) -> dict[str, list[str]]:
    table = spreadsheets.read("its attachment", Attachment(data=data).content(), ("gene", "value"))
    found: dict[str, list[str]] = {}
    for row in table.rows:
        if "value" in row.cells:
            found.setdefault(gene_symbol(row.cells.get("gene", "")), []).append(row.cells["value"])
    return found


def _tabled(chart: Chart, path: Path) -> Iterator[Profile]:
    system = chart.catalogue.site.patient_id_system
    try:
        rows = read_table(path, path.stat().st_ctime_ns)
    except (OSError, UsageError):
        raise Outage("ehr.expression.table cannot be read; `oncogate doctor` says why") from None
    for identifier in chart.record.patient.identifier:
        for row in rows.get(identifier.value, ()) if system in (None, identifier.system) else ():
            cells = {gene_symbol(c): [cell] for c, cell in row.cells.items() if c not in _ABOUT}
            day = spreadsheets.day(row.cells["date"])
            said = Concept(text=row.cells.get("site"))
            organs = chart.catalogue.organs_in(said) or ({ELSEWHERE} if said.text else set())
            source = Source(kind="table", reference=path.name, date=day.isoformat())
            site = Site(frozenset(organs), chart.catalogue.sides(said))
            if cells:
                yield Profile(Fact(_named(cells), When(day, day), (source,), site), cells)


@lru_cache(maxsize=1)
def read_table(path: Path, changed_ns: int) -> dict[str, list[spreadsheets.Row]]:
    """Rows by patient ID. `changed_ns` only renews the cache."""
    table = spreadsheets.read_file(path, ("patient_id", "date"))
    rows: dict[str, list[spreadsheets.Row]] = {}
    for row in table.rows:
        try:
            spreadsheets.day(row.cells.get("date", ""))
        except ValueError as error:
            raise table.error(row, "date", str(error)) from None
        rows.setdefault(row.cells.get("patient_id", ""), []).append(row)
    return rows
