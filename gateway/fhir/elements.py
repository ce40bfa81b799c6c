"""The parts of FHIR R4 resources that OncoGate reads. Everything else in them is ignored."""

import base64
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, StrictFloat, StrictInt, ValidationError
from pydantic.alias_generators import to_camel

from gateway.fhir.dates import check_date

Json = dict[str, Any]
Date = Annotated[str, check_date]


class Element(BaseModel):
    model_config = ConfigDict(
        frozen=True, alias_generator=to_camel, populate_by_name=True, allow_inf_nan=False
    )


class Coding(Element):
    system: str = ""
    code: str = ""
    display: str = ""


class Extension(Element):
    url: str = ""
    value_codeable_concept: "Concept | None" = None


class Concept(Element):
    coding: tuple[Coding, ...] = ()
    text: str | None = None
    extension: tuple[Extension, ...] = ()

    @property
    def phrases(self) -> list[str]:
        words = [self.text, *(coding.display for coding in self.coding)]
        return [phrase.replace("\N{ZERO WIDTH SPACE}", "").strip() for phrase in words if phrase]

    @property
    def codes(self) -> set[str]:
        return {coding.code for coding in self.coding}

    @property
    def qualifiers(self) -> list["Concept"]:
        return [e.value_codeable_concept for e in self.extension if e.value_codeable_concept]


class Reference(Element):
    reference: str = ""
    display: str = ""

    @property
    def target(self) -> str:
        """`Type/id`, whether the reference is relative, absolute or versioned."""
        return "/".join(self.reference.split("/_history/")[0].split("/")[-2:])


class Identifier(Element):
    system: str = ""
    value: str = ""
    use: str = ""


class Period(Element):
    start: Date | None = None
    end: Date | None = None


class Quantity(Element):
    value: StrictFloat | StrictInt | None = None
    comparator: str = ""
    unit: str = ""
    code: str = ""


class Range(Element):
    low: Quantity | None = None
    high: Quantity | None = None
    type: Concept | None = None
    applies_to: tuple[Concept, ...] = ()
    text: str = ""


class Meta(Element):
    security: tuple[Coding, ...] = ()
    tag: tuple[Coding, ...] = ()


class Attachment(Element):
    content_type: str = ""
    data: str = ""
    url: str = ""

    def content(self) -> bytes:
        return base64.b64decode(self.data)


class Resource(Element):
    resource_type: str
    id: str
    subject: Reference = Reference()
    code: Concept = Concept()
    # The elements that could not be read. They hold their defaults.
    malformed: tuple[str, ...] = ()

    @property
    def reference(self) -> str:
        return f"{self.resource_type}/{self.id}"

    @classmethod
    def salvage(cls, raw: Json) -> Self:
        """Keeps what can be read, so that a broken resource can still be dated and named."""
        # A modifier extension changes the meaning in a way that we do not know.
        broken = {"modifierExtension"} if raw.get("modifierExtension") else set()
        try:
            return cls.model_validate(raw | {"malformed": sorted(broken)})
        except ValidationError as error:
            broken |= {str(problem["loc"][0]) for problem in error.errors()}
        kept = {key: value for key, value in raw.items() if key not in broken}
        return cls.model_validate({"id": "unnamed"} | kept | {"malformed": sorted(broken)})


class Link(Element):
    other: Reference
    type: str


class Patient(Resource):
    meta: Meta = Meta()
    identifier: tuple[Identifier, ...] = ()
    gender: str = ""
    birth_date: Date | None = None
    link: tuple[Link, ...] = ()

    def linked(self, kind: str) -> list[str]:
        return [
            link.other.target.removeprefix("Patient/") for link in self.link if link.type == kind
        ]

    @property
    def is_test(self) -> bool:
        return any(label.code == "HTEST" for label in (*self.meta.security, *self.meta.tag))


class Component(Element):
    code: Concept = Concept()
    value_quantity: Quantity | None = None
    value_codeable_concept: Concept | None = None
    value_integer: StrictInt | None = None
    value_string: str | None = None
    value_boolean: bool | None = None
    value_range: Range | None = None
    data_absent_reason: Concept | None = None
    interpretation: tuple[Concept, ...] = ()
    reference_range: tuple[Range, ...] = ()


class Finding(Resource):
    """What Observation and DiagnosticReport share."""

    status: str = ""
    category: tuple[Concept, ...] = ()
    effective_date_time: Date | None = None
    effective_instant: Date | None = None
    effective_period: Period = Period()
    issued: Date | None = None

    @property
    def date(self) -> str | None:
        effective = self.effective_date_time or self.effective_instant
        return effective or self.effective_period.start or self.issued

    @property
    def stands(self) -> bool:
        return self.status not in ("entered-in-error", "cancelled", "registered")

    @property
    def provisional(self) -> bool:
        return self.status in ("preliminary", "partial")


class Observation(Finding, Component):
    focus: tuple[Reference, ...] = ()
    part_of: tuple[Reference, ...] = ()
    has_member: tuple[Reference, ...] = ()
    derived_from: tuple[Reference, ...] = ()
    body_site: Concept | None = None
    specimen: Reference | None = None
    method: Concept | None = None
    component: tuple[Component, ...] = ()


class DiagnosticReport(Finding):
    result: tuple[Reference, ...] = ()
    specimen: tuple[Reference, ...] = ()
    conclusion: str = ""
    conclusion_code: tuple[Concept, ...] = ()
    presented_form: tuple[Attachment, ...] = ()


class Stage(Element):
    summary: Concept | None = None
    assessment: tuple[Reference, ...] = ()


class Condition(Resource):
    extension: tuple[Extension, ...] = ()
    clinical_status: Concept = Concept()
    verification_status: Concept = Concept()
    body_site: tuple[Concept, ...] = ()
    onset_date_time: Date | None = None
    onset_period: Period = Period()
    abatement_date_time: Date | None = None
    recorded_date: Date | None = None
    stage: tuple[Stage, ...] = ()

    @property
    def date(self) -> str | None:
        return self.onset_date_time or self.onset_period.start or self.recorded_date

    @property
    def stands(self) -> bool:
        return not self.verification_status.codes & {"entered-in-error", "refuted"}

    @property
    def provisional(self) -> bool:
        return bool(self.verification_status.codes & {"unconfirmed", "provisional", "differential"})

    @property
    def over(self) -> bool:
        return bool(self.clinical_status.codes & {"inactive", "remission", "resolved"})


class Procedure(Resource):
    status: str = ""
    body_site: tuple[Concept, ...] = ()
    reason_code: tuple[Concept, ...] = ()
    reason_reference: tuple[Reference, ...] = ()
    performed_date_time: Date | None = None
    performed_period: Period = Period()

    @property
    def date(self) -> str | None:
        return self.performed_date_time or self.performed_period.start

    @property
    def stands(self) -> bool:
        return self.status not in ("entered-in-error", "not-done", "preparation")
