"""A person's declaration of whose a slide file is, and the instance that the two make."""

import datetime as dt
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydicom import Dataset
from pydicom.uid import VLWholeSlideMicroscopyImageStorage

from gateway import spreadsheets
from gateway.dicom import microscopy
from gateway.dicom.headers import Header, concept
from gateway.dicom.layers import COARSEST_MICRONS, FINEST_MICRONS, Layer, Linked
from gateway.dicom.preparation import stain_name
from gateway.edition import derived_uid
from gateway.errors import UsageError
from gateway.spreadsheets import CellError, Row, Table

REQUIRED = ("file", "patient_id", "date", "specimen")
OPTIONAL = ("issuer", "birth_date", "sex", "accession", "stain", "frozen", "microns", "synthetic")
# To pass over such a column would lose a check on the patient, or a reason to leave a slide out.
_MISNAMED = re.compile(r"issuer|birth|dob|sex|gender|stain|frozen|micron|mpp|^side$|lateral")
_YES, _NO = ("yes", "y", "true", "1", "x"), ("no", "n", "false", "0")
_SEXES = {"f": "F", "female": "F", "m": "M", "male": "M", "o": "O", "other": "O"}
T = TypeVar("T")


@dataclass(frozen=True)
class Link:
    patient_id: str
    date: dt.date
    specimen: str
    issuer: str
    birth_date: dt.date | None
    sex: str
    accession: str
    stain: str | None
    frozen: bool
    microns: float | None
    synthetic: bool


@dataclass(frozen=True)
class Scanned:
    """What a slide file says of itself. Its `fingerprint` is the same under any name."""

    fingerprint: str
    width: int
    height: int
    microns: float | None


def read_links(path: Path) -> Iterator[tuple[str, Link | CellError]]:
    """Each row's file, with its link or what is wrong with it."""
    table = spreadsheets.read_file(path, REQUIRED)
    for column in table.columns:
        if column not in (*REQUIRED, *OPTIONAL) and _MISNAMED.search(column):
            known = ", ".join((*REQUIRED, *OPTIONAL))
            raise UsageError(
                f"{path}: rename or remove the column {column}; these are read: {known}"
            )
    for row in table.rows:
        if name := row.cells.get("file"):
            try:
                yield name, _link(table, row)
            except CellError as error:
                yield name, error


def header(link: Link, scanned: Scanned, linked: Linked) -> Header:
    """Raises ValueError unless the file and its link give one size for a pixel.

    The instance's UID follows the file, and the study's also its patient. So a corrected link is
    a resend under another study, and no archive sees one study with two patients.
    """
    microns = scanned.microns or link.microns
    if microns is None:
        raise ValueError("it states no pixel size; give one in its link's microns column")
    if link.microns and abs(link.microns / microns - 1) > 0.02:
        raise ValueError(f"it states {microns:g} µm a pixel, and its link {link.microns:g}")
    owner = (scanned.fingerprint, link.issuer, link.patient_id, str(link.date), link.accession)
    return Header(
        sop_uid=derived_uid("slide", scanned.fingerprint),
        sop_class=VLWholeSlideMicroscopyImageStorage,
        series_uid=derived_uid("slide series", *owner),
        study_uid=derived_uid("slide study", *owner),
        frame_of_reference=derived_uid("slide frame", *owner),
        modality="SM",
        patient_id=link.patient_id,
        issuer=link.issuer,
        birth_date=link.birth_date,
        sex=link.sex,
        study_date=link.date,
        accession=link.accession,
        description=link.specimen[:64],
        specimen=concept(words=link.specimen),
        synthetic=link.synthetic,
        layer=Layer(
            width=scanned.width,
            height=scanned.height,
            microns=microns,
            stain=link.stain,
            frozen=link.frozen,
            linked=linked,
        ),
    )


def attributes(header: Header) -> Dataset:
    """A linked slide's attributes, as routes match them and as results copy them."""
    description = header.description.replace("\\", "/")
    return microscopy.item(
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=header.sop_class,
        SOPInstanceUID=header.sop_uid,
        SeriesInstanceUID=header.series_uid,
        StudyInstanceUID=header.study_uid,
        FrameOfReferenceUID=header.frame_of_reference,
        Modality=header.modality,
        PatientID=header.patient_id,
        PatientBirthDate=f"{header.birth_date:%Y%m%d}" if header.birth_date else "",
        PatientSex=header.sex,
        StudyDate=f"{header.study_date:%Y%m%d}",
        AccessionNumber=header.accession,
        SeriesDescription=description,
        **microscopy.specimen(header.series_uid[-16:], description),
        **({"IssuerOfPatientID": header.issuer} if header.issuer else {}),
        **({"SyntheticData": "YES"} if header.synthetic else {}),
    )


def _link(table: Table, row: Row) -> Link:
    def optional(column: str, parser: Callable[[str], T]) -> T | None:
        return table.parse(row, column, parser) if column in row.cells else None

    link = Link(
        patient_id=table.parse(row, "patient_id", _identifier),
        date=table.parse(row, "date", spreadsheets.day),
        specimen=table.parse(row, "specimen", _words),
        issuer=optional("issuer", _identifier) or "",
        birth_date=optional("birth_date", spreadsheets.day),
        sex=optional("sex", _sex) or "",
        accession=optional("accession", lambda text: _identifier(text, 16)) or "",
        stain=optional("stain", lambda text: stain_name([text])),
        frozen=bool(optional("frozen", _flag)),
        microns=optional("microns", _microns),
        synthetic=bool(optional("synthetic", _flag)),
    )
    if link.birth_date and link.birth_date > link.date:
        raise table.error(row, "birth_date", "it is after the slide's date")
    return link


def _identifier(text: str, longest: int = 64) -> str:
    if re.fullmatch(r"\d[.,]\d+E\+\d+", text, re.I):
        raise ValueError(f"a spreadsheet has rounded {text!r}; format the column as text")
    if len(text) > longest or "\\" in text or not text.isprintable():
        raise ValueError(f"DICOM takes up to {longest} characters on one line, with no backslash")
    return text


def _words(text: str) -> str:
    return " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", text).split())


def _sex(text: str) -> str:
    if text.casefold() not in (*_SEXES, "u", "unknown"):
        raise ValueError(f"{text!r} is not F, M or O")
    return _SEXES.get(text.casefold(), "")


def _flag(text: str) -> bool:
    if text.casefold() not in (*_YES, *_NO):
        raise ValueError(f"{text!r} is not yes or no")
    return text.casefold() in _YES


def _microns(text: str) -> float:
    if not FINEST_MICRONS <= (value := spreadsheets.number(text)) <= COARSEST_MICRONS:
        raise ValueError(f"a pixel is {FINEST_MICRONS} to {COARSEST_MICRONS} µm wide, not {text}")
    return value
