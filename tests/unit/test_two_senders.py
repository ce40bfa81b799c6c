"""One study, with no issuer, from peers that may mean different patients by its ID."""

import pytest

from gateway.demo.records import SYSTEM
from tests.ward import PACS, kidney_record, kidney_study

OTHER = "urn:oid:2.999.7"


def peers(first, second):
    systems = {"pacs": first, "b": second}
    return {
        "peers": [
            PACS | {"name": name, "ae_title": name.upper(), "patient_id_system": system}
            for name, system in systems.items()
        ]
    }


@pytest.mark.parametrize("mend", ["setting", "issuer"])
@pytest.mark.parametrize("same_bytes", [True, False])
def test_two_readings_of_one_id_are_held_until_mended(ward, same_bytes, mend):
    ward.restart(dicom=peers(SYSTEM, OTHER))
    ward.record(*kidney_record()).receive(study := kidney_study()).settle()
    for dataset in () if same_bytes else study:
        dataset.InstitutionName = "B"
    case = ward.receive(study, "b").settle().case
    assert (case["state"], case["status"]) == ("held", "entered-in-error")
    assert SYSTEM in case["reason"] and OTHER in case["reason"]
    assert ward.receive(study).settle().case["state"] == "held"

    if mend == "setting":
        ward.restart(dicom=peers(SYSTEM, SYSTEM))
    for dataset in study if mend == "issuer" else ():
        dataset.IssuerOfPatientID = SYSTEM
    case = ward.receive(study, "b").settle().case
    assert (case["state"], case["issuer"]) == ("scored", SYSTEM)


@pytest.mark.parametrize("systems", [(None, SYSTEM), (SYSTEM, None), (SYSTEM, SYSTEM)])
def test_a_sender_with_no_system_or_the_same_raises_no_doubt(ward, systems):
    ward.restart(dicom=peers(*systems))
    ward.record(*kidney_record()).receive(study := kidney_study()).settle()
    case = ward.receive(study, "b").settle().case
    assert (case["state"], case["issuer"], case["revision"]) == ("scored", SYSTEM, 1)
