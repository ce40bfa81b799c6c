"""A study that a PACS corrects to another patient, in each way that PACSs do it."""

import pytest
from pydicom import Dataset
from pydicom.uid import KeyObjectSelectionDocumentStorage, generate_uid

from tests.unit.test_identity import resent, subjects
from tests.ward import kidney_record, kidney_study

CORRECTED = [("Patient/P1", "entered-in-error"), ("Patient/P2", "preliminary")]


def rejection(study, **attributes):
    uids = {"SOPInstanceUID": generate_uid(), "SeriesInstanceUID": generate_uid()}
    kind = {"SOPClassUID": KeyObjectSelectionDocumentStorage, "Modality": "KO"}
    (note,) = resent(study[:1], **uids, **kind, **attributes)
    note.ConceptNameCodeSequence, note.ContentSequence = [Dataset()], [Dataset() for _ in study]
    note.ConceptNameCodeSequence[0].CodeValue = "113037"
    for item, rejected in zip(note.ContentSequence, study, strict=True):
        item.ReferencedSOPInstanceUID = rejected.SOPInstanceUID
    return [note]


def in_halves(study):
    corrected = resent(study, PatientID="P2")
    return [corrected[5:], corrected[:5]]


def anew(study, **attributes):
    return kidney_study("P2", StudyInstanceUID=study[0].StudyInstanceUID, **attributes)


def noted_in_the_new_study(study):
    new = kidney_study("P2")
    return [new, rejection(study, PatientID="P2", StudyInstanceUID=new[0].StudyInstanceUID)]


WAYS = {
    "resent in halves": in_halves,
    "a note, then the same UIDs": lambda s: [rejection(s), resent(s, PatientID="P2")],
    "the same UIDs, then a note": lambda s: [resent(s, PatientID="P2"), rejection(s)],
    "a note, then a new study": lambda s: [rejection(s), kidney_study("P2")],
    "new instances, then a note": lambda s: [anew(s), rejection(s)],
    "a note in the new study": noted_in_the_new_study,
}


@pytest.mark.parametrize("way", WAYS)
def test_the_result_is_withdrawn_and_the_corrected_study_is_a_new_case(ward, way):
    study = kidney_study()
    ward.record(*kidney_record(), *kidney_record("P2")).receive(study).settle()
    first = ward.case["id"]
    for part in WAYS[way](study):
        ward.receive(part).settle(recheck=False)
    assert subjects(ward) == CORRECTED
    old, new = ward.cases()
    assert (old["id"], old["status"], new["revision"]) == (first, "entered-in-error", 1)
    assert old["state"] == "withdrawn"
    assert sorted(report.PatientID for report in ward.reports()) == ["P1", "P1", "P2"]
