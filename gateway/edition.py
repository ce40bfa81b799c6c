"""One revision of a case as it goes out: its identifiers, status and wording."""

import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from typing import Literal

from inference.segmenting import NONE_AT_MARK, NONE_FOUND
from inference.values import (
    Classification,
    Contribution,
    Explanation,
    Finding,
    Prediction,
    Result,
    Source,
    Used,
)

Status = Literal["preliminary", "final", "amended", "entered-in-error"]
WITHDRAWN: Status = "entered-in-error"
NOTICE = "Decision support for research use. Not verified by a clinician."
_NAMESPACE = uuid.UUID("6f0d1b0e-5c53-4b0a-9d51-7a3c0e6c2f94")


def derived_id(*parts: object) -> uuid.UUID:
    return uuid.uuid5(_NAMESPACE, repr(parts))


def derived_uid(*parts: object) -> str:
    """A UID under the arc for UUIDs (PS3.5 B.2), the same for the same parts."""
    return f"2.25.{derived_id(*parts).int}"


def device_uid(model: str, version: int | str) -> str:
    return derived_uid("device", model, int(version))


@dataclass(frozen=True)
class Edition:
    """A withdrawal carries the result that it withdraws, and the `reason`."""

    case: str
    revision: int
    status: Status
    issued: datetime
    result: Result
    reason: str | None = None

    @property
    def withdrawn(self) -> bool:
        return self.status == WITHDRAWN

    @property
    def device_uid(self) -> str:
        return device_uid(self.result.model, self.result.version)

    @property
    def algorithms(self) -> list[tuple[str, str]]:
        """The name and version of the model, then of any segmenter whose outline it used."""
        cited = (s for used in self.result.basis.used for s in used.sources if s.kind == "model")
        ahead = (source.reference.rpartition(" version ")[::2] for source in cited)
        return [(self.result.model, str(self.result.version)), *dict.fromkeys(ahead)]

    @property
    def withdrawal(self) -> str:
        mapped = any(finding.saliency or finding.attention for finding in self.result.findings)
        return f"Do not use the earlier result{', or its heat maps' * mapped}: {self.reason}"

    def uid(self, of: str) -> str:
        return derived_uid(self.case, self.revision, of)

    def tracking_uid(self, finding: Finding) -> str:
        return derived_uid(self.case, finding.key)

    def statements(self) -> Iterator[tuple[str, str]]:
        """What every rendering says besides its numbers, as (heading, text)."""
        basis = self.result.basis
        if self.withdrawn:
            yield "Withdrawn", self.withdrawal
        else:
            for finding in self.result.findings:
                yield "Result", summary(self.result, finding)
                yield from (("Classification", classes(c)) for c in finding.classifications)
                if explanation := finding.explanation:
                    yield "Contributions", _explained(explanation)
                    if features := _changes(explanation.features):
                        yield (
                            "Features",
                            f"Against the training medians, in percentage points: {features}",
                        )
                    if pathways := _changes(explanation.pathways):
                        yield "Pathways", f"Against unknown genes, in percentage points: {pathways}"
            yield from (("Used", _used(used)) for used in basis.used)
            yield from (("Assumed", assumption) for assumption in basis.assumed)
            if missing := [*basis.missing_modalities, *basis.missing]:
                yield "Missing", ", ".join(missing)
            yield from (("Note", note) for note in basis.notes)
        if self.result.generated_data:
            yield "Note", "The model was fitted to generated data"
        yield "Model", f"{self.result.model} version {self.result.version}"
        yield "Notice", NOTICE


def lesion(result: Result, finding: Finding) -> str:
    """Its name in every rendering. Lesions that would share one are numbered."""
    kind = None if finding.kind == "organ" else finding.kind
    name = " ".join(filter(None, (finding.side, result.basis.anchor.organ, kind))).capitalize()
    alike = [f.key for f in result.findings if (f.side, f.kind) == (finding.side, finding.kind)]
    return f"{name} {alike.index(finding.key) + 1}" if len(alike) > 1 else name


def by_weight(result: Result) -> list[Finding]:
    """Those with a risk, then the largest, then marks where nothing was measured, then organs."""
    return sorted(
        result.findings,
        key=lambda f: (not f.predictions, f.kind == "organ", -(f.long_axis_mm or 0)),
    )


def is_negative(finding: Finding) -> bool:
    """The model looked and found nothing, as against a lesion that it could not measure."""
    return finding.note in (NONE_AT_MARK, NONE_FOUND)


def one_line(text: str) -> str:
    """Text from a record or an operator may hold control characters, which DICOM's may not."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", text).split())


def span(months: int) -> str:
    years, rest = divmod(months, 12)
    count, unit = (months, "month") if rest else (years, "year")
    return f"{count} {unit}{'s' * (count != 1)}"


def outcome(result: Result, prediction: Prediction) -> str:
    return ", ".join([prediction.label, *result.basis.conditions])


def percent(probability: float) -> float:
    return round(probability * 100, 2)


def summary(result: Result, finding: Finding) -> str:
    parts = [", ".join([lesion(result, finding), *sizes(finding)])]
    parts += [in_words(result, same) for same in by_outcome(finding)]
    return ". ".join(filter(None, (*parts, finding.note)))


def sizes(finding: Finding) -> Iterator[str]:
    if finding.long_axis_mm is not None:
        yield f"long axis {finding.long_axis_mm:.1f} mm"
    if finding.volume_ml is not None:
        yield f"volume {float(f'{finding.volume_ml:.3g}'):g} ml"


def by_outcome(finding: Finding) -> list[list[Prediction]]:
    return [[*same] for _, same in groupby(finding.predictions, lambda each: each.outcome)]


def points(count: int) -> str:
    return f"{count} point{'s' * (count != 1)}"


def in_words(result: Result, predictions: list[Prediction]) -> str:
    """Of one outcome, at one or more horizons."""
    last = predictions[-1]
    risks = ", ".join(_risk(p) for p in predictions if p.probability is not None)
    figures = [
        None if last.points is None else points(last.points),
        risks + (f", counted from {last.origin}" if last.months else ""),
        last.group and f"{last.group} risk group",
    ]
    return f"Risk of {outcome(result, last)}: {'; '.join(filter(None, figures))}"


def _risk(prediction: Prediction) -> str:
    text = share(prediction.probability or 0)
    if prediction.interval:
        text += " (95% interval {} to {})".format(*map(share, prediction.interval))
    return text + (f" within {span(prediction.months)}" if prediction.months else "")


def share(probability: float) -> str:
    if probability >= 0.9995:
        return "over 99.9%"
    return "under 0.1%" if probability < 0.0005 else f"{probability:.1%}"


def classes(classification: Classification) -> str:
    ranked = sorted(classification.probabilities.items(), key=lambda pair: -pair[1])
    shares = ", ".join(f"{name.replace('_', ' ')} {share(part)}" for name, part in ranked)
    return f"{classification.label}: {shares}"


def _explained(explanation: Explanation) -> str:
    start = f"{explanation.reference} has {share(explanation.reference_risk)} at the last horizon"
    return f"{start}. Change in percentage points: {_changes(explanation.contributions)}"


def _changes(contributions: Sequence[Contribution]) -> str:
    ranked = sorted(contributions, key=lambda c: -abs(c.change))
    return ", ".join(f"{c.label} {signed(c.change)}" for c in ranked)


def signed(change: float) -> str:
    """In percentage points."""
    return f"{round(change * 100, 1) + 0:+.1f}"


def stated(used: Used) -> str:
    value = used.value.replace("_", " ") if isinstance(used.value, str) else f"{used.value:g}"
    unit = {"a": "years", "1": None}.get(used.unit or "", used.unit)
    return " ".join(filter(None, (f"{used.label}: {value}", unit)))


def _used(used: Used) -> str:
    text = stated(used)
    sources = "; ".join(map(cite, used.sources))
    return ", ".join(filter(None, (text, used.reading))) + (f" ({sources})" if sources else "")


def cite(source: Source) -> str:
    origin = {
        "fhir": "",
        "dicom": "DICOM ",
        "operator": "entered by an operator from ",
        "model": "outlined by ",
    }
    quote = f'"{source.quote}"' if source.quote else None
    return ", ".join(
        filter(None, (origin.get(source.kind, "") + source.reference, source.date, quote))
    )
