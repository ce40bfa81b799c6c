"""Stacks a series into a volume, or names the reason why it cannot."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pydicom import Dataset, dcmread

from gateway.dicom.acquisition import b_value, require_hounsfield
from gateway.dicom.headers import Plane
from gateway.dicom.pixels import decode
from gateway.dicom.slices import MODALITIES, Slice, frame_number, group, instance_uid, slices_of
from gateway.dicom.studies import Instance, Study
from inference.errors import NotScored, Waiting
from inference.geometry import Array, as_matrix
from inference.values import Scan

AIR_HU = -1024
# Positions are often rounded to 0.1 mm.
_TOLERANCE_MM = 0.11


def plane_affine(plane: Plane, step: Array | None = None) -> Array:
    """Takes (slice, row, column) to patient space. `step` leads to the next slice."""
    along_row, along_column = np.reshape(plane.orientation, (2, 3))
    affine = np.eye(4)
    affine[:3, 0] = np.cross(along_row, along_column) if step is None else step
    affine[:3, 1] = along_column * plane.spacing[0]
    affine[:3, 2] = along_row * plane.spacing[1]
    affine[:3, 3] = plane.position
    return affine


def stack(series: Sequence[Instance]) -> Scan:
    """Order and spacing come from positions, never from InstanceNumber or SliceThickness."""
    images = [instance for instance in series if not instance.header.localizer]
    slices = [one for instance in images for one in slices_of(instance)]
    modalities = {MODALITIES[instance.header.sop_class] for instance in images}
    if len(modalities) > 1:
        raise NotScored("the series mixes modalities")
    if len({one.frame_of_reference for one in slices}) > 1:
        raise NotScored("the slices of the series lie in different frames of reference")
    if modalities == {"MR"}:
        slices = _highest_b_value(slices)
    planes = [one.plane for one in slices]
    if len(planes) < 2:
        raise Waiting("awaiting the rest of the series")
    grids = np.array([(*p.orientation, *p.spacing, p.rows, p.columns) for p in planes])
    if np.ptp(grids, axis=0).max() > 1e-3:
        raise NotScored("the slices of the series differ in direction, spacing or size")

    positions = np.array([plane.position for plane in planes])
    depths = positions @ plane_affine(planes[0])[:3, 0]
    order = np.argsort(depths)
    positions, gaps = positions[order], np.diff(depths[order])
    if gaps.min() < 0.01:
        raise NotScored("two slices of the series share a position, as two phases would")
    if gaps.max() > 1.5 * gaps.min():
        raise Waiting("slices are missing from the series, or it is unevenly spaced")
    step = (positions[-1] - positions[0]) / len(gaps)
    even = positions[0] + np.arange(len(positions))[:, None] * step
    if np.abs(positions - even).max() > _TOLERANCE_MM:
        raise NotScored("the slices of the series are unevenly spaced")

    slices = [slices[index] for index in order]
    header = slices[0].instance.header
    # UIDs and geometry, not bytes: the same slice in another transfer syntax is the same slice.
    content = "".join(f"{one.name}{one.plane}" for one in slices)
    return Scan(
        series_uid=header.series_uid,
        description=header.description or "unnamed series",
        slices=tuple(one.name for one in slices),
        digest=hashlib.sha256(content.encode()).hexdigest(),
        rows=planes[0].rows,
        columns=planes[0].columns,
        affine=as_matrix(plane_affine(planes[order[0]], step)),
        modality=modalities.pop(),
    )


def _highest_b_value(slices: list[Slice]) -> list[Slice]:
    """A diffusion series holds one volume for each b-value; the highest shows a tumour best."""
    if len({one.plane for one in slices}) == len(slices):
        return slices
    b_values = [b_value(one) for one in slices]
    if None in b_values:
        return slices
    highest = max(b or 0 for b in b_values)
    kept = [one for one, b in zip(slices, b_values, strict=True) if b == highest]
    if {one.plane for one in kept} != {one.plane for one in slices}:
        raise Waiting("slices are missing from the series at its highest b-value")
    return kept


def read_slices(study: Study | None, names: Sequence[str]) -> Array:
    """Each slice with its own rescale. CT is in Hounsfield units, with padding as air."""
    if study is None or not set(map(instance_uid, names)) <= set(study.instances):
        raise Waiting("a slice of the series is no longer there")
    by_instance = defaultdict(list)
    for name in names:
        by_instance[instance_uid(name)].append(name)
    read: dict[str, Array] = {}
    for uid, wanted in by_instance.items():
        frames = _values(study.instances[uid], [frame_number(name) for name in wanted])
        read.update(zip(wanted, frames, strict=True))
    return np.stack([read[name] for name in names])


def _values(instance: Instance, frames: list[int | None]) -> list[Array]:
    is_ct = MODALITIES.get(instance.header.sop_class) == "CT"
    with instance.path.open("rb") as file:
        try:
            dataset = dcmread(file)
            return [_rescaled(dataset, frame, is_ct) for frame in frames]
        except NotScored:
            raise
        except Exception:
            problem = f"slice {instance.header.sop_uid} is damaged, undecodable or has no rescale"
            raise NotScored(problem) from None


def _rescaled(dataset: Dataset, frame: int | None, is_ct: bool) -> Array:
    stored = decode(dataset, frame).reshape(dataset.Rows, dataset.Columns)
    rescale = group(dataset, frame, "PixelValueTransformationSequence")
    if is_ct:
        require_hounsfield(dataset, frame)
        voxels = stored * np.float32(float(rescale.RescaleSlope))
        voxels += np.float32(float(rescale.RescaleIntercept))
    else:
        voxels = stored.astype(np.float32)
        if dataset.PhotometricInterpretation == "MONOCHROME1":
            # With no unit to go by, signal is what is shown bright.
            voxels = (-1 if dataset.PixelRepresentation else 2**dataset.BitsStored - 1) - voxels
        voxels *= float(rescale.get("RescaleSlope") or 1)
        voxels += float(rescale.get("RescaleIntercept") or 0)
    if isinstance(padding := dataset.get("PixelPaddingValue"), int):
        # Scanners write it as US even when the pixels are signed.
        voxels[stored == np.array(padding).astype(stored.dtype)] = AIR_HU if is_ct else 0
    return voxels.astype(np.float32)
