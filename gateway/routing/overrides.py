"""Inputs that an operator has supplied. One holds for one tumour, as its record then stood."""

from collections.abc import Sequence
from typing import Any

from gateway.errors import UsageError
from gateway.routing import gathering
from gateway.site import Site
from gateway.store.tables import Case, Decision
from inference.errors import Held, Refusal
from inference.manifest import Manifest
from inference.values import Evidence, Feature


def in_record(site: Site, case_id: str, name: str) -> dict[str, Any]:
    """Whose record the case rests on now, and what that says of the input."""
    with site.database.read() as session:
        case = session.get_one(Case, case_id)
    route = site.settings.route(case.watch.route)
    assert route is not None
    gathered = gathering.gather(site, route, gathering.holdings(site, case.watch), case.watch)
    candidate = next((c for c in gathered.candidates if c.key == case.anchor), None)
    manifest = next(model.manifest for model in site.models(route) if name in model.manifest.inputs)
    try:
        if gathered.join is None or candidate is None:
            raise (candidate and candidate.refusal) or Held("the case has changed")
        evidence = gathered.join.evidence(candidate, manifest)
    except Refusal as refusal:
        raise UsageError(f"no input can be supplied while {refusal}") from None
    about = {"record": evidence.subject.record, "organ": evidence.anchor.organ}
    return about | {"over": _says(evidence, name)}


def apply(evidence: Evidence, manifest: Manifest, decisions: Sequence[Decision]) -> Evidence:
    """Raises `Held` if the record has since said something new that disagrees."""
    latest = {d.detail["input"]: d.detail for d in decisions if d.action == "supply"}
    features = dict(evidence.features)
    for name, detail in latest.items():
        if not detail["feature"] or name not in manifest.inputs:
            continue
        anchor = evidence.anchor
        same = (detail["record"], detail["organ"]) == (evidence.subject.record, anchor.organ)
        if not same or detail["side"] not in (None, anchor.side):
            continue
        supplied, now = Feature.model_validate(detail["feature"]), _says(evidence, name)
        if now not in (None, detail["over"], str(supplied.value)):
            label = manifest.inputs[name].label
            raise Held(
                f"{label}: an operator supplied {supplied.value}, and the record has "
                f"since changed to: {now}"
            )
        features[name] = supplied
    return evidence.model_copy(update={"features": features})


def _says(evidence: Evidence, name: str) -> str | None:
    feature = evidence.features.get(name)
    return str(feature.value) if feature else evidence.refused.get(name)
