"""Stacking slices, and the lung model's path from a mark to a SEG."""

import copy
import subprocess
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom.uid import generate_uid
from scipy import ndimage
from scipy.spatial.transform import Rotation

from gateway.demo import phantoms, records
from gateway.dicom.headers import Header, Plane
from gateway.dicom.series import read_slices, stack
from gateway.dicom.studies import Identity, Instance, assemble, read_files
from inference.errors import NotScored, Waiting
from inference.geometry import transform
from inference.scoring import score
from inference.values import Anchor, Evidence, Mark, Source
from tests.servers.process import program
from tests.ward import encoded, said

CT = "1.2.840.10008.5.1.4.1.1.2"
NODULE = (62, 10, 0)


def slices_at(positions, orientation=(1, 0, 0, 0, 1, 0), **header):
    return [
        Instance(
            Header(
                sop_uid=str(index),
                sop_class=CT,
                series_uid="2",
                study_uid="1",
                plane=Plane(
                    position=position,
                    orientation=orientation,
                    spacing=(0.7, 0.9),
                    rows=4,
                    columns=6,
                ),
                **header,
            ),
            None,
            "",
        )
        for index, position in enumerate(positions)
    ]


def axial(*depths, **header):
    return slices_at([(0, 0, z) for z in depths], **header)


@settings(max_examples=60)
@given(
    st.tuples(*[st.floats(-3, 3)] * 3),
    st.floats(-0.5, 0.5),
    st.floats(0.5, 5),
    st.permutations(range(6)),
)
def test_every_voxel_lies_where_its_header_says(angles, tilt, spacing, order):
    along_row, along_column, normal = Rotation.from_euler("xyz", angles).as_matrix().T
    positions = [(10, -20, 30) + k * spacing * (normal + tilt * along_column) for k in order]
    scan = stack(slices_at([tuple(p) for p in positions], (*along_row, *along_column)))
    for index, uid in enumerate(scan.slices):
        # PS3.3 C.7.6.2.1.1, for row 3 and column 5.
        expected = positions[int(uid)] + 5 * 0.9 * along_row + 3 * 0.7 * along_column
        assert transform(scan.affine, (index, 3, 5)) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("series", "refusal", "reason"),
    [
        (axial(0, 2, 6, 8), Waiting, "missing"),
        (axial(0, 2, 2, 4), NotScored, "share a position"),
        (axial(0, 2, 4, 6.8, 9.6), NotScored, "unevenly"),
        (
            axial(0, 2) + slices_at([(0, 0, 4)], (0, 1, 0, 0, 0, 1)),
            NotScored,
            "differ in direction",
        ),
    ],
)
def test_a_faulty_series_gives_a_reason_and_no_volume(series, refusal, reason):
    with pytest.raises(refusal, match=reason):
        stack(series)


def test_a_localizer_is_left_out():
    localizer = slices_at([(0, 0, 3)], (0, 1, 0, 0, 0, 1), localizer=True)
    assert len(stack(axial(0, 2, 4) + localizer).slices) == 3


def volume(folder):
    study = assemble("", read_files([folder]), lambda _: Identity(None, ""))
    scan = stack(list(study.instances.values()))
    return scan, read_slices(study, scan.slices)


def test_a_real_series_equals_simpleitks(shared):
    import SimpleITK

    folder = shared / "studies/ct-kidney-KiTS-00000/noncontrast"
    image = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))
    scan, voxels = volume(folder)
    assert np.array_equal(voxels, SimpleITK.GetArrayFromImage(image))
    assert transform(scan.affine, (7, 8, 9)) == pytest.approx(
        image.TransformIndexToPhysicalPoint((9, 8, 7))
    )


@pytest.mark.parametrize(
    "command",
    [["dcmcjpeg", "+e1"], ["dcmcjpls"], ["dcmcrle"], ["dcmconv", "+tb"], ["dcmconv", "+td"]],
)
def test_each_slices_rescale_and_any_transfer_syntax(tmp_path, command):
    stored = np.arange(-12, 12, dtype=np.int16).reshape(4, 6) * 50
    slices = phantoms.ct_series(np.zeros((2, 4, 6)), phantoms.Grid((2, 4, 6), (2, 1, 1)), {})
    for slope, dataset in enumerate(slices, start=1):
        dataset.set_pixel_data(stored, "MONOCHROME2", 16, generate_instance_uid=False)
        dataset.RescaleSlope, dataset.RescaleIntercept = slope, -10
        dataset.add_new("PixelPaddingValue", "SS", -600)
        path = tmp_path / f"{slope}.dcm"
        path.write_bytes(encoded(dataset))
        subprocess.run([program(command[0]), *command[1:], path, path], check=True)
    expected = np.stack([stored - 10, stored * 2 - 10])
    expected[:, 0, 0] = -1024
    assert np.array_equal(volume(tmp_path)[1], expected)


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
