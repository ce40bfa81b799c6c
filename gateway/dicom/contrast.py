"""Intravenous contrast, as far as an image's attributes say. Silence or a conflict is unknown."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pydicom import Dataset

from gateway.dicom.headers import text
from gateway.settings.series import Phase

_PHASE_WORDS: dict[Phase, str] = {
    "arterial": r"art|arteri[ae]l+e?|cortico ?med\w*",
    "venous": r"portal(?! vein)|porto ?venous|venous|ven|pv",
    "nephrographic": r"nephro|nephrogra\w+|nephrogenic",
    "delayed": r"delay(ed|s)?|excret\w+|urographic|equilibrium",
}
# PS3.3 C.7.6.16.2.12. The other terms name no phase of ours.
_PHASE_TERMS: dict[str, Phase] = {
    "ARTERIAL": "arterial",
    "VENOUS": "venous",
    "PORTAL_VENOUS": "venous",
    "DELAYED": "delayed",
}
_AGENT = r"((iv|intravenous) )?(con|contrast|gad|gd|c|iv)"
_WITHOUT = re.compile(
    rf"\b((non?|pre|without|w ?o) ?{_AGENT}|nativ\w*|(un|non ?)enhanced|plain|ncct|nect)\b"
    # Alone, but not as in "pre op" or "w/o fat sat".
    r"|\b(pre|without|w ?o)\b(?=$| (\d|(w|with|and|post)\b))"
    r"|\bc-(?!\w)(?! ?spine)|(?<!\w)-c\b"
)
_WITH = re.compile(
    rf"\b((with|w|post) ?{_AGENT}|contrast|cect|gad|gadolinium)\b|\bc ?\+|\+ ?(c|gd)\b"
)
_BOTH = re.compile(r"\b(w|with|post)\b")
_BY_MOUTH = re.compile(r"\b(oral|po|rectal|enteral|barium|water|gastro\w+|volumen|readi ?cat)\b")
_BY_VEIN = re.compile(r"\b(i ?v|intravenous)\b")
_BY_MOUTH_PHRASE = re.compile(r"\b((with|w|without|w ?o|no) )?(oral|po|rectal)( contrast)?\b")
_NO_AGENT = {"no", "none", "n", "0", "no contrast", "without", "nil"}
_SILENT = {"", "n a", "na", "unknown", "-"}


@dataclass(frozen=True, slots=True)
class Contrast:
    given: bool | None = None
    agent: str = ""
    phase: Phase | None = None


def contrast(dataset: Dataset, usage: Sequence[Dataset], delay_s: float | None) -> Contrast:
    """`usage` is a frame's Contrast/Bolus Usage Sequence, and outranks what the series says."""
    agents = dataset.get("ContrastBolusAgentSequence") or ()
    enteral = {text(a, "ContrastBolusAgentNumber") for a in agents if _is_enteral(a)}
    names = [text(a, "CodeMeaning") for a in agents if not _is_enteral(a)]
    agent = " ".join(filter(None, (text(dataset, "ContrastBolusAgent"), *names)))
    words = _BY_MOUTH_PHRASE.sub(" ", _words(text(dataset, "SeriesDescription")))
    named = {phase for phase, said in _PHASE_WORDS.items() if re.search(rf"\b({said})\b", words)}
    usage = [item for item in usage if text(item, "ContrastBolusAgentNumber") not in enteral]
    terms = {text(item, "ContrastBolusAgentPhase") for item in usage}
    administered = {text(item, "ContrastBolusAgentAdministered") for item in usage} - {""}
    if administered:
        says = {"YES" in administered and "PRE_CONTRAST" not in terms}
        named = {_PHASE_TERMS[term] for term in terms if term in _PHASE_TERMS} or named
    elif delay_s is not None and delay_s < 0:
        says = {False} | _by_words(words, bool(named))
    else:
        says = _by_agent(dataset, _words(agent)) | _by_words(words, bool(named))
    given = says.pop() if len(says) == 1 else None
    if not given:
        return Contrast(given, "", None if given is None else "unenhanced")
    return Contrast(True, agent, named.pop() if len(named) == 1 else None)


def _words(value: str) -> str:
    value = re.sub(r"(?<=\w)-(?=\w)", " ", value.lower().replace("_", " "))
    return re.sub(r"[^a-z0-9+-]+", " ", value).strip()


def _by_words(words: str, names_phase: bool) -> set[bool]:
    """A protocol's name, such as "w/o & w contrast", says both."""
    rest, without = _WITHOUT.subn(" ", words)
    given = names_phase or _WITH.search(rest) or (without and _BOTH.search(rest))
    return {True} if given and not without else {False, bool(given)} if without else set()


def _by_agent(dataset: Dataset, agent: str) -> set[bool]:
    if agent in _NO_AGENT:
        return {False}
    return set() if agent in _SILENT or _is_enteral(dataset, agent) else {True}


def _is_enteral(dataset: Dataset, agent: str = "") -> bool:
    routes = dataset.get("ContrastBolusAdministrationRouteSequence") or ()
    said = [agent, text(dataset, "ContrastBolusRoute"), *(text(r, "CodeMeaning") for r in routes)]
    words = _words(" ".join(said))
    return bool(_BY_MOUTH.search(words)) and not _BY_VEIN.search(words)
