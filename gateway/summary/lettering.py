"""The summary's fonts, and text that they can show as it is."""

import unicodedata
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path

import typst
from PIL import ImageFont

UNSHOWN = "\ufffd"
_FOLDER = Path(str(files("weblate_fonts"))) / "static" / "weblate_fonts"
# In the order of fallback. No system font is used, so a page is the same on every machine.
_FAMILIES = {
    "Source Sans 3": "source-sans/ttf/SourceSans3-Regular.ttf",
    **{
        f"Kurinto Sans {script}".strip(): f"kurinto/ttf/KurintoSans{script}-Rg.ttf"
        for script in ("", "SC", "JP", "TC", "KR")
    },
}
# Persian and Indic names are spelt with these.
_JOINERS = "\u200c\u200d"
_MOST_MARKS = 4


@cache
def fonts() -> typst.Fonts:
    folders = sorted({(_FOLDER / file).parent for file in _FAMILIES.values()})
    return typst.Fonts(include_system_fonts=False, include_embedded_fonts=False, font_paths=folders)


def families(name: str) -> list[str]:
    """Japanese draws some ideographs in its own way, and kana show that a name is Japanese."""
    listed = list(_FAMILIES)
    if any("KANA" in (n := unicodedata.name(c, "")) or "HIRAGANA" in n for c in name):
        listed.insert(1, listed.pop(listed.index("Kurinto Sans JP")))
    return listed


def legible(text: str) -> str:
    """Each character that would be drawn as nothing, or as something else, becomes `UNSHOWN`.

    A direction override would reverse its neighbours, and a private-use character, as Japanese
    names have, means another thing in each font.
    """
    shown, marks = [], 0
    for character in text:
        marks = marks + 1 if unicodedata.category(character).startswith("M") else 0
        if character.isspace():
            shown.append(" ")
        else:
            shown.append(character if marks <= _MOST_MARKS and _can_draw(character) else UNSHOWN)
    return "".join(shown)


@lru_cache(maxsize=4096)
def _can_draw(character: str) -> bool:
    if unicodedata.category(character).startswith("C"):
        return character in _JOINERS
    return character.isascii() or any(
        _drawn(file, character) != _drawn(file, "\U0010ffff") for file in _FAMILIES.values()
    )


def _drawn(file: str, character: str) -> bytes:
    """A font draws every character that it lacks as the same box."""
    font = ImageFont.truetype(_FOLDER / file, 24, layout_engine=ImageFont.Layout.BASIC)
    return bytes(font.getmask(character))
