"""A slide's stain, and whether it is a frozen section, from its codes or its wording."""

import re
from collections.abc import Iterable, Iterator

from pydicom import Dataset

# PS3.16 TID 8001 and 8003, in SNOMED CT and in the older SNOMED RT.
_USING_SUBSTANCE, _STAINING = {"424361007", "G-C350"}, {"127790008", "P3-00003"}
_PROCESSING_TYPE = "111701"
_FROZEN_CODES = {"27872000", "433469005", "309059004"}
_SUBSTANCES = {
    "12710003": "haematoxylin",
    "C-22968": "haematoxylin",
    "36879007": "eosin",
    "C-22919": "eosin",
    "104210008": "H&E",
}
_HE = re.compile(r"\bH ?([&+/-]|and) ?E\b|\bHE\b|\bha?ematoxylin\W+(and\W+)?eosin\b", re.I)
_HAEMATOXYLIN = re.compile(r"((mayer|harris|gill)('?s)? )?ha?ematoxylin", re.I)
_EOSIN = re.compile(r"((water|spirit) soluble )?eosin( y)?", re.I)
_OTHER = re.compile(
    r"\b(IHC|immuno\w+|PAS|trichrome|giemsa|reticulin|unstained|ki.?67|CD\d+|CK\d+|PD.?L1)\b", re.I
)
_FROZEN = re.compile(r"(?<!not )(?<!non)(?<!non[- ])(frozen|freezing|cryosection|cryostat)", re.I)


def stain_name(substances: Iterable[str]) -> str | None:
    """ "he" for haematoxylin and eosin alone. Any other stain is named without its counterstain."""
    names = {
        re.sub(r"\W*\bstain(ed|ing)?\b.*", "", name.strip(), flags=re.I) for name in substances
    }
    both = {name for name in names if _HE.fullmatch(name)}
    blue = {name for name in names if _HAEMATOXYLIN.fullmatch(name)}
    pink = {name for name in names if _EOSIN.fullmatch(name)}
    others = names - both - blue - pink - {""}
    if not others and (both or (blue and pink)):
        return "he"
    words = re.findall(r"[^\W_]+", " ".join(sorted(others or names)).lower())
    return "-".join(words)[:40] or None


def preparation(dataset: Dataset) -> tuple[str | None, bool]:
    """The stain, and whether it is frozen. The steps' codes count before any description."""
    substances, frozen = [], False
    described = [
        str(dataset.get(key) or "") for key in ("SeriesDescription", "ContainerDescription")
    ]
    for specimen in dataset.get("SpecimenDescriptionSequence") or ():
        keys = ("SpecimenShortDescription", "SpecimenDetailedDescription")
        described += [str(specimen.get(key) or "") for key in keys]
        stated = list(_codes(specimen, "SpecimenTypeCodeSequence"))
        for step in specimen.get("SpecimenPreparationSequence") or ():
            items = list(_items(step))
            kinds = {code for name, code, _ in items if name == _PROCESSING_TYPE}
            stated += [(code, words) for _, code, words in items]
            if not kinds or kinds & _STAINING:
                substances += [
                    _SUBSTANCES.get(code) or words or code
                    for name, code, words in items
                    if name in _USING_SUBSTANCE
                ]
        frozen |= any(code in _FROZEN_CODES or _FROZEN.search(words) for code, words in stated)
    wording = "; ".join(described).replace("_", " ")
    return stain_name(substances) or _worded_stain(wording), frozen or bool(_FROZEN.search(wording))


def _worded_stain(wording: str) -> str | None:
    if other := _OTHER.search(wording):
        return stain_name([other[0]])
    # In lower case it is the pronoun.
    return "he" if any(found[0] not in ("he", "He") for found in _HE.finditer(wording)) else None


def _items(step: Dataset) -> Iterator[tuple[str, str, str]]:
    """Each content item's name code, value code and value in words."""
    for item in step.get("SpecimenPreparationStepContentItemSequence") or ():
        name, _ = next(_codes(item, "ConceptNameCodeSequence"), ("", ""))
        text = ("", str(item.get("TextValue") or ""))
        yield name, *next(_codes(item, "ConceptCodeSequence"), text)


def _codes(dataset: Dataset, keyword: str) -> Iterator[tuple[str, str]]:
    for item in dataset.get(keyword) or ():
        yield str(item.get("CodeValue") or "").strip(), str(item.get("CodeMeaning") or "")
