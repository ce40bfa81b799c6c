"""What the DICOM writers share: codes, equipment, and a clean copy of the source's header."""

from io import BytesIO
from typing import Any

import highdicom as hd
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import ExplicitVRLittleEndian
from pydicom.valuerep import TM

from gateway import __version__
from gateway.dicom.headers import MANUFACTURER, PATIENT_AND_STUDY, day, text
from gateway.edition import Edition

FINDINGS = {
    "tumour": Code("108369006", "SCT", "Neoplasm"),
    "nodule": Code("27925004", "SCT", "Nodule"),
}
SIDES = {"left": Code("7771000", "SCT", "Left"), "right": Code("24028007", "SCT", "Right")}
_SERIES_NUMBERS = {"SR": 9000, "SEG": 9500, "saliency": 8500}


def template(dataset: Dataset) -> Dataset:
    """Makes a source's header fit to copy from: Type 2 attributes present, bad values emptied."""
    dataset.decode()
    for keyword in (*PATIENT_AND_STUDY, "PositionReferenceIndicator"):
        if dataset.get(keyword) is None:
            setattr(dataset, keyword, "")
    for keyword in ("PatientBirthDate", "StudyDate"):
        value = day(text(dataset, keyword))
        setattr(dataset, keyword, value.isoformat().replace("-", "") if value else "")
    try:
        dataset.StudyTime = str(TM(text(dataset, "StudyTime").replace(":", "")) or "")
    except ValueError:
        dataset.StudyTime = ""
    sex = text(dataset, "PatientSex").upper()
    dataset.PatientSex = sex if sex in ("F", "M", "O") else ""
    return dataset


def identification(edition: Edition, modality: str, copy: str = "") -> dict[str, Any]:
    """Each revision is a series of its own, since many archives never reopen one.

    `copy` tells apart objects that say the same in several studies.
    """
    result = edition.result
    status = "WITHDRAWN" if edition.withdrawn else edition.status
    # A map is an image among the scanner's own, so a list of series has to say what it is.
    name = f"{result.model[:31]} saliency" if modality == "saliency" else result.model[:40]
    algorithm = hd.ContributingEquipment(
        manufacturer=MANUFACTURER,
        purpose_of_reference=Code("109102", "DCM", "Processing Equipment"),
        manufacturer_model_name=result.model,
        software_versions=str(result.version),
    )
    algorithm.DeviceUID = edition.device_uid
    return {
        "series_instance_uid": edition.uid(f"{modality}{copy} series"),
        "sop_instance_uid": edition.uid(modality + copy),
        "series_number": _SERIES_NUMBERS[modality] + edition.revision,
        "instance_number": 1,
        "series_description": f"{name} #{edition.revision} {status}",
        "manufacturer": MANUFACTURER,
        "manufacturer_model_name": MANUFACTURER,
        "software_versions": __version__,
        "device_serial_number": edition.device_uid,
        "contributing_equipment": [algorithm],
        "specific_character_set": "ISO_IR 192",
        "transfer_syntax_uid": ExplicitVRLittleEndian,
    }


def encode(dataset: Dataset, source: Dataset) -> bytes:
    if "SyntheticData" in source:
        dataset.SyntheticData = source.SyntheticData
    file = BytesIO()
    dataset.save_as(file, enforce_file_format=True)
    return file.getvalue()
