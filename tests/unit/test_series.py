"""The lung model's path from a mark to a SEG."""

import copy
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from pydicom.uid import generate_uid
from scipy import ndimage

from gateway.demo import phantoms, records
from gateway.dicom.series import read_slices, stack
from gateway.dicom.studies import Identity, assemble, read_files
from inference.geometry import transform
from inference.scoring import score
from inference.values import Anchor, Evidence, Mark, Source
from tests.ward import said

NODULE = (62, 10, 0)


@pytest.fixture(scope="module")
def chest():
    return phantoms.chest(
        {"PatientID": "P1", "StudyDate": "20200310"}, [(NODULE, 14), ((-60, -20, 8), 9)]
    )


@pytest.fixture
def lung(ward):
    return ward.record(records.patient("P1", "male", "1950-01-01"))


def test_a_study_awaits_its_mark_and_says_so(lung, chest):
    lung.receive(chest.slices).settle()
    assert lung.case["state"] == "waiting" and "awaiting a reader's mark" in lung.case["reason"]
    lung.receive(
        [phantoms.mark(chest, NODULE), phantoms.mark(chest, (-64, -20, 8), (-56, -20, 8))]
    ).settle()
    sizes = {f["side"]: f["long_axis_mm"] for f in lung.result()["findings"]}
    assert sizes == pytest.approx({"left": 14, "right": 9}, abs=1.5)
    (_, seg), (_, report) = lung.sent
    assert (seg.SegmentationType, len(seg.SegmentSequence)) == ("BINARY", 2)
    assert seg.SOPInstanceUID in str(report) and lung.assessments() == []


def test_no_result_stands_on_a_series_with_a_gap(lung, chest):
    lung.receive([*chest.slices[:5], *chest.slices[6:], phantoms.mark(chest, NODULE)]).settle()
    assert lung.case["state"] == "waiting" and "slices are missing" in lung.case["reason"]
    assert lung.receive(chest.slices[5:6]).settle().case["revision"] == 1


def test_a_nodule_that_the_scan_cuts_off_is_not_measured_until_the_rest_comes(lung, chest):
    lung.receive([*chest.slices[:17], phantoms.mark(chest, NODULE)]).settle()
    (finding,) = lung.result()["findings"]
    assert finding["volume_ml"] is None and "runs past the scan" in finding["note"]
    assert lung.receive(chest.slices[17:]).settle().result()["findings"][0]["volume_ml"] > 1


def test_a_mark_in_empty_lung_gives_a_negative_result(lung, chest):
    lung.receive([*chest.slices, phantoms.mark(chest, (60, -35, 0))]).settle()
    ((_, report),) = lung.sent
    assert "No nodule was found at this mark" in said(report)[0]


def test_a_mark_in_soft_tissue_gives_no_size(shared, ward):
    model = ward.site.model("lung-nodule")
    study = assemble(
        "",
        read_files([shared / "studies/ct-chest-LIDC-IDRI-0001/ct"]),
        lambda _: Identity(None, ""),
    )
    scan = stack(list(study.instances.values()))
    voxels = read_slices(study, scan.slices[60:73])
    solid = np.argwhere(ndimage.minimum_filter(voxels, (13, 45, 45))[6] > -200)
    chosen = np.random.default_rng(0).choice(solid, 12)
    marks = [
        Mark(
            id=str(n),
            points=[transform(scan.affine, (66, *at))],
            source=Source(kind="dicom", reference="1"),
        )
        for n, at in enumerate(chosen)
    ]
    evidence = Evidence(anchor=Anchor(organ="lung"), scan=scan, marks=marks)
    images = SimpleNamespace(read_slices=cache(lambda uids: read_slices(study, uids)))
    result = score(model, evidence, ward.site.runtime, images)
    assert [finding.volume_ml for finding in result.findings] == [None] * 12


def test_a_corrected_mark_replaces_the_first(lung, chest):
    first, second = phantoms.mark(chest, (60, -35, 0)), phantoms.mark(chest, NODULE)
    second.PredecessorDocumentsSequence = second._collect_predecessors([first])
    lung.receive([*chest.slices, second, first]).settle()
    assert [f["note"] for f in lung.result()["findings"]] == [None]


def test_a_damaged_slice_ends_only_its_own_case(lung, chest):
    damaged = copy.deepcopy(chest.slices)
    damaged[16].PixelData = damaged[16].PixelData[:1000]
    lung.receive([*damaged, phantoms.mark(chest, NODULE)]).settle()
    assert lung.case["state"] == "not_scored" and damaged[16].SOPInstanceUID in lung.case["reason"]


@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        ("ISO_IR 100", "Müller^Zoë"),
        ("GB18030", "王^小东"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎"),
    ],
)
def test_outputs_carry_the_name_and_survive_a_sloppy_header(lung, chest, character_set, name):
    slices = copy.deepcopy(chest.slices)
    for dataset in slices:
        dataset.SpecificCharacterSet, dataset.PatientName = character_set, name
        dataset.PatientSex = "U"
        del dataset.AccessionNumber, dataset.StudyTime, dataset.StudyID
    dose = copy.deepcopy(slices[0])
    dose.SOPClassUID, dose.SOPInstanceUID, dose.SeriesInstanceUID = (
        "1.2.3.4",
        generate_uid(),
        generate_uid(),
    )
    lung.receive([*slices, dose, phantoms.mark(chest, NODULE)]).settle()
    assert [str(dataset.PatientName) for _, dataset in lung.sent] == [name, name]
