"""Evidence in, result out."""

import math
from functools import partial
from typing import Any

from inference.errors import NotScored, Waiting
from inference.explaining import explain
from inference.forecasting import forecast
from inference.fusion import predicting
from inference.fusion.encoding import Encoded
from inference.fusion.explaining import Explainer
from inference.fusion.imaging import Cache, Images, Unusable, without
from inference.measuring import long_axis_mm, volume_ml
from inference.planning import plan
from inference.repository import Model
from inference.runtimes import Runtime
from inference.segmenting import CUT_OFF, Segmenter
from inference.steps import Segment
from inference.values import Evidence, Finding, Result
from inference.volumes import mask_from


def score(
    model: Model,
    evidence: Evidence,
    runtime: Runtime,
    images: Images,
    cache: Cache = lambda _, make: make(),
) -> Result:
    """A fused model does without an image that it cannot prepare, and says so."""
    manifest = model.manifest
    prepared = plan(manifest, evidence)
    if prepared.fused:
        try:
            encoded = predicting.encode(model, [prepared.fused], runtime, [images], cache)
        except Unusable as fault:
            try:
                return score(model, without(evidence, fault), runtime, images, cache)
            except Waiting as wait:
                raise NotScored(str(wait)) from None
        findings = _fused(encoded)
    elif (step := manifest.segmenter) and evidence.scan:
        segmenter = Segmenter(
            evidence.scan, partial(runtime.run, model, step.network), images.read_slices
        )
        findings = (
            segmenter.at_marks(step, evidence.marks)
            if isinstance(step, Segment)
            else segmenter.everywhere(step)
        )
    else:
        (ahead,) = forecast(model, [prepared], runtime)
        explanation = next(iter(explain(model, [prepared], runtime)), None)
        largest, *others = _tumours(evidence)
        prognosis = {
            "predictions": ahead.predictions,
            "curve": ahead.curve,
            "explanation": explanation,
        }
        findings = (largest.model_copy(update=prognosis), *others)
    return Result(
        model=manifest.name,
        version=manifest.version,
        title=manifest.title,
        generated_data=manifest.training.generated,
        basis=prepared.basis,
        findings=findings,
        runtime=runtime.name,
    )


def _fused(encoded: Encoded) -> tuple[Finding, ...]:
    (patient,), (ahead,) = encoded.patients, predicting.forecast(encoded)
    explainer, (largest, *others) = Explainer(encoded, 0), _tumours(patient.evidence)
    update = {
        "predictions": ahead.predictions,
        "curve": ahead.curve,
        "classifications": ahead.classifications,
        "explanation": explainer.explanation(),
        "saliency": explainer.saliency(),
        "attention": explainer.attention(),
    }
    modality, scan = encoded.fusion.modality_of("volume"), patient.evidence.scan
    if modality and scan and patient.centre and not patient.evidence.outlines:
        branch, seen = encoded.fusion.branches[modality], encoded.seen[modality][0]
        if branch.kind == "volume" and branch.segments:
            mask, cut_off = mask_from(seen["tumour"][0], seen["affine"], scan, patient.centre)
            if mask and not cut_off:
                # A reader's own line stands.
                length = largest.long_axis_mm or long_axis_mm(mask)
                update |= {"mask": mask, "volume_ml": volume_ml(mask), "long_axis_mm": length}
            else:
                update["note"] = CUT_OFF if mask else "The model outlined no tumour"
    return (largest.model_copy(update=update), *others)


def agree(one: Result, other: Result) -> bool:
    """Whether two results are the same but for the runtime, and its rounding."""
    # A level of a heat map may round either way.
    ignored: Any = {"runtime": True, "findings": {"__all__": {"saliency", "attention"}}}
    return _close(*(result.model_dump(mode="json", exclude=ignored) for result in (one, other)))


def _close(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return _close(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_close, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, abs_tol=1e-4)
    return one == other


def _tumours(evidence: Evidence) -> list[Finding]:
    """Each lesion is measured by itself; the largest comes first, and carries the prognosis."""
    sizes: list[tuple[float | None, float | None]] = [
        (long_axis_mm(outline.mask), volume_ml(outline.mask)) for outline in evidence.outlines
    ]
    sizes += [(mark.length_mm, None) for mark in evidence.marks if mark.length_mm]
    sizes.sort(key=lambda size: (size[0], size[1] or 0), reverse=True)
    return [
        Finding(
            key=f"tumour-{number}",
            kind="tumour",
            side=evidence.anchor.side,
            long_axis_mm=long_axis,
            volume_ml=volume,
        )
        for number, (long_axis, volume) in enumerate(sizes or [(None, None)], start=1)
    ]
