"""What kind of picture a CT or MR image is: its weighting, its b-value, its unit."""

import re
from dataclasses import dataclass
from functools import lru_cache

from pydicom import Dataset, dcmread

from gateway.dicom.headers import text, values
from gateway.dicom.slices import ENHANCED, MODALITIES, Slice, group, placed
from gateway.dicom.studies import Instance
from inference.errors import NotScored
from inference.volumes import Weighting

_PROJECTIONS = {"MIP", "MINIP", "MAX_IP", "MIN_IP", "PROJECTION IMAGE"}
# Computed maps, and contrasts whose names or timings would otherwise pass for one of the four.
_OTHER_TYPES = {"EADC", "FA", "P", "PHASE", "SUB", "SUBTRACTION", "T1 MAP", "T2 MAP", "T2_STAR"}
_OTHER_WORDS = re.compile(
    r"eadc|exponential|flair|stir|tirm|trufi|fiesta|b[ft]fe|ssfp|ktrans|subtr"
    r"|t2 ?(\*|star)|t[12] ?map|\b(sub|fa|pd)\b"
)
_ADC_WORDS = re.compile(r"adc\b|apparent diffusion")
_DIFFUSION_WORDS = re.compile(r"dwi|diff|\bdti\b|\bb ?\d{3,4}\b")
_T_WORDS = re.compile(r"(?<![a-z0-9])[a-z]?(t[12])(?!\d)")
# Usual bounds in milliseconds: a long echo weights by T2, and short repetition and echo by T1.
_T2_LEAST_TE, _T1_MOST_TR, _T1_MOST_TE = 60, 900, 30
# Siemens keeps the b-value of a classic image in the sequence name, as in "*ep_b800t".
_SEQUENCE_B = re.compile(r"ep_b(\d+)t?$")


@dataclass(frozen=True)
class Acquisition:
    """`unfit` says why no model of anatomy can take the image."""

    weighting: Weighting | None = None
    unfit: str | None = None


@lru_cache(maxsize=4096)
def acquisition(instance: Instance) -> Acquisition:
    """From the image's attributes; of a multi-frame image, from its first frame's."""
    sop_class = instance.header.sop_class
    frame = 1 if sop_class in ENHANCED else None
    with instance.path.open("rb") as file:
        try:
            dataset = dcmread(file, stop_before_pixels=True)
            if _PROJECTIONS & set(values(dataset, "ImageType")):
                return Acquisition(unfit="its images are projections")
            if MODALITIES.get(sop_class) == "CT":
                require_hounsfield(dataset, frame)
            is_mr = MODALITIES.get(sop_class) == "MR"
            return Acquisition(weighting(dataset, frame) if is_mr else None)
        except NotScored as why:
            return Acquisition(unfit=str(why))
        except Exception:
            return Acquisition(unfit=f"the header of {instance.header.sop_uid} is damaged")


def require_hounsfield(dataset: Dataset, frame: int | None) -> None:
    """Classic scanners write "unspecified" over Hounsfield units; an enhanced image means it."""
    unit = text(group(dataset, frame, "PixelValueTransformationSequence"), "RescaleType")
    if unit not in (("HU",) if frame else ("", "HU", "US")):
        raise NotScored("the series is not in Hounsfield units")


def weighting(dataset: Dataset, frame: int | None = None) -> Weighting | None:
    """None for any other contrast, and where the timings contradict the description."""
    types = set(values(dataset, "ImageType"))
    words = re.sub(r"[^a-z0-9*]+", " ", text(dataset, "SeriesDescription").lower())
    stated = text(group(dataset, frame, "MRImageFrameTypeSequence"), "AcquisitionContrast")
    if types & _OTHER_TYPES or _OTHER_WORDS.search(words):
        return None
    if "ADC" in types or (_ADC_WORDS.search(words) and "ORIGINAL" not in types):
        return "adc"
    if "DIFFUSION" in (*types, stated) or _b_value(dataset, frame):
        return "dwi"
    if stated not in ("", "UNKNOWN", "MIXED"):
        found = {stated.lower()}
    elif _DIFFUSION_WORDS.search(words):
        return "dwi"
    else:
        found = set(_T_WORDS.findall(words)) | _by_timing(dataset, frame)
    return "t1" if found == {"t1"} else "t2" if found == {"t2"} else None


def _by_timing(dataset: Dataset, frame: int | None) -> set[str]:
    repetition = _number(
        group(dataset, frame, "MRTimingAndRelatedParametersSequence"), "RepetitionTime"
    )
    echo = _number(group(dataset, frame, "MREchoSequence"), "EffectiveEchoTime")
    echo = echo or _number(dataset, "EchoTime")
    sequence = set(values(dataset, "ScanningSequence"))
    if not (echo and repetition) or "EP" in sequence:
        return set()
    if echo >= _T2_LEAST_TE:
        return {"inversion recovery" if "IR" in sequence else "t2"}
    return {"t1"} if repetition <= _T1_MOST_TR and echo <= _T1_MOST_TE else set()


def b_value(one: Slice) -> float | None:
    return _b_values(one.instance).get(one.frame)


@lru_cache(maxsize=4096)
def _b_values(instance: Instance) -> dict[int | None, float | None]:
    frames = [one.frame for one in placed(instance)]
    with instance.path.open("rb") as file:
        try:
            dataset = dcmread(file, stop_before_pixels=True)
            return {frame: _b_value(dataset, frame) for frame in frames}
        except Exception:
            raise NotScored(f"the header of {instance.header.sop_uid} is damaged") from None


def _b_value(dataset: Dataset, frame: int | None) -> float | None:
    stated = _number(group(dataset, frame, "MRDiffusionSequence"), "DiffusionBValue")
    named = _SEQUENCE_B.search(text(dataset, "SequenceName"))
    return float(named[1]) if stated is None and named else stated


def _number(dataset: Dataset, keyword: str) -> float | None:
    try:
        return float(text(dataset, keyword))
    except ValueError:
        return None
