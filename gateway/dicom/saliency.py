"""Writes where a model looked as a Parametric Map (PS3.3 A.75) on the source slices.

The map is grey. dciodvfy refuses one with a palette, whether it is carried or named by its UID.
"""

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code

from gateway.dicom.sources import Sources
from gateway.dicom.sr import SCHEME
from gateway.dicom.studies import Study
from gateway.dicom.writing import identification
from gateway.edition import Edition
from inference.errors import NotScored
from inference.geometry import Array, Volume, shifted
from inference.heat import Saliency
from inference.patches import box_under, resample
from inference.values import Scan
from inference.volumes import slice_spacing_mm

# The stored value of the most salient cell.
PEAK = 255
_SALIENCY = Code("saliency", SCHEME, "Saliency, relative to the greatest")
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")


def saliency_map(edition: Edition, scan: Scan, study: Study, saliency: Saliency) -> Dataset:
    """One frame for each slice that the saliency's grid covers, with that slice's own pixels."""
    first, levels = _on_slices(saliency, scan)
    sources = Sources.named(study, scan.slices[first : first + len(levels)])
    sources.set_spacing(slice_spacing_mm(scan))
    written = hd.pm.ParametricMap(
        source_images=sources.images,
        pixel_array=levels,
        contains_recognizable_visual_features=False,
        real_world_value_mappings=[
            hd.pm.RealWorldValueMapping(
                lut_label="Saliency",
                lut_explanation=_SALIENCY.meaning,
                unit=Code("1", "UCUM", "no units"),
                value_range=(0, PEAK),
                slope=1 / PEAK,
                intercept=0,
                quantity_definition=_SALIENCY,
            )
        ],
        voi_lut_transformations=[
            hd.VOILUTTransformation(window_center=(PEAK + 1) / 2, window_width=PEAK + 1)
        ],
        derivation=_ARTIFICIAL_INTELLIGENCE,
        content_label="SALIENCY",
        content_description="Decision support for research use",
        **identification(edition, "saliency"),
    )
    # Type 2C, and unknown: a region may cross the midline.
    written.Laterality = ""
    sources.cite(written)
    return written


def _on_slices(saliency: Saliency, scan: Scan) -> tuple[int, Array]:
    """The first slice that is covered, and the stored values from there to the last.

    Values are linear between the cells' centres, level from there to the grid's edge, and zero
    beyond it, where the model did not look.
    """
    padded, affine = np.pad(saliency.heat.weights(), 1, "edge"), shifted(saliency.affine, [-1] * 3)
    size = (len(scan.slices), scan.rows, scan.columns)
    start, stop = box_under(affine, padded.shape, scan.affine, size)
    grid, shape = shifted(scan.affine, start), tuple((stop - start).clip(1))
    cells = Volume(np.ones(saliency.heat.shape, np.uint8), np.asarray(saliency.affine))
    covered = resample(cells, grid, shape, 0, order=0) > 0
    slices = np.flatnonzero(covered.any(axis=(1, 2)))
    if (stop <= start).any() or not slices.size:
        raise NotScored("the saliency lies outside the scan")
    weights = resample(Volume(padded, affine), grid, shape, 0) * covered
    weights = weights[slices[0] : slices[-1] + 1]
    levels = np.zeros((len(weights), *size[1:]), np.uint16)
    levels[:, start[1] : stop[1], start[2] : stop[2]] = np.rint(weights * PEAK)
    return int(start[0] + slices[0]), levels
