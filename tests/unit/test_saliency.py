"""The saliency map, SEG and SR on each kind of source, read back by other software."""

import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import dcmread

from gateway.demo import pelvis, phantoms
from gateway.demo.phantoms import PROSTATE, Grid
from gateway.dicom import documents
from gateway.dicom.images import StudyImages
from gateway.dicom.saliency import saliency_map
from inference import volumes
from inference.errors import NotScored
from inference.geometry import transform
from inference.values import Evidence, Finding
from tests.outputs import CATALOGUE, edition_of, hot_at, run, verified
from tests.scans import PATIENT, enhanced, opened, study_at, study_of
from tests.ward import encoded

GRID = Grid((16, 40, 48), (3, 1.5, 1.25))
SHUFFLED = np.random.default_rng(0).permutation(16)
GENERATED = {
    "ct": lambda: phantoms.abdomen(PATIENT, [], GRID).slices,
    "enhanced-ct": lambda: [enhanced(phantoms.abdomen(PATIENT, [], GRID).slices[::-1])],
    "enhanced-mr": lambda: [
        enhanced([slices[n] for n in part])
        for slices in [pelvis.mr(PATIENT, [], GRID).slices]
        for part in (SHUFFLED[:9], SHUFFLED[9:])
    ],
    "ultrasound": lambda: pelvis.ultrasound(PATIENT, [], GRID).slices,
}
REAL = {"oblique-mr": "mr-prostate-ProstateX-0000/adc", "tilted-ct": "ct-tilted-phantom"}


@pytest.fixture(scope="module", params=[*GENERATED, *REAL])
def source(request, tmp_path_factory):
    """A study, its scan, and the centre of one of its voxels."""
    if request.param in REAL:
        study = study_at(request.getfixturevalue("shared") / "studies" / REAL[request.param])
    else:
        study = study_of(tmp_path_factory.mktemp("study"), GENERATED[request.param]())
    scan, _ = opened(study)
    index = (len(scan.slices) // 2 - 1, scan.rows // 2 + 3, scan.columns // 2 - 5)
    return study, scan, tuple(transform(scan.affine, index))


def tilted(scan):
    """dcmqi stacks frames along their normal, so it cannot place those of a tilted gantry."""
    axes = np.array(scan.affine)[:3, :3]
    return not np.allclose(axes[:, 0] @ axes[:, 1:], 0, atol=0.01)


def positions(derived, indices):
    """PS3.3 C.7.6.2.1.1, from the object's own attributes."""
    shared = derived.SharedFunctionalGroupsSequence[0]
    cosines = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
    steps = cosines[::-1] * np.array(shared.PixelMeasuresSequence[0].PixelSpacing)[:, None]
    frames = derived.PerFrameFunctionalGroupsSequence
    corners = np.array([f.PlanePositionSequence[0].ImagePositionPatient for f in frames])
    return corners[indices[:, 0]] + indices[:, 1:] @ steps


def assert_lies_on_its_sources(derived, study):
    cited = set()
    for groups in derived.PerFrameFunctionalGroupsSequence:
        (item,) = groups.DerivationImageSequence[0].SourceImageSequence
        image = study.instances[item.ReferencedSOPInstanceUID].attributes()
        cited.add(image.SOPInstanceUID)
        frame_of_reference = image.get("VolumeFrameOfReferenceUID", image.FrameOfReferenceUID)
        if "ReferencedFrameNumber" not in item:
            position = image.ImagePositionPatient
        else:
            own = image.PerFrameFunctionalGroupsSequence[item.ReferencedFrameNumber - 1]
            position = (
                own.PlanePositionVolumeSequence[0].ImagePositionVolume
                if image.Modality == "US"
                else own.PlanePositionSequence[0].ImagePositionPatient
            )
        assert groups.PlanePositionSequence[0].ImagePositionPatient == pytest.approx(list(position))
        assert item.ReferencedSOPClassUID == image.SOPClassUID
        assert derived.FrameOfReferenceUID == frame_of_reference
        for keyword in ("PatientID", "StudyInstanceUID", "Rows", "Columns"):
            assert derived[keyword].value == image[keyword].value
    listed = derived.ReferencedSeriesSequence[0].ReferencedInstanceSequence
    assert cited <= {item.ReferencedSOPInstanceUID for item in listed} <= set(study.instances)


def test_the_hot_cell_is_the_brightest_pixel_of_a_valid_map(source, tmp_path):
    study, scan, point = source
    made = saliency_map(edition_of(), scan, study, hot_at(point), PROSTATE)
    written = verified(encoded(made), tmp_path / "map.dcm")
    assert_lies_on_its_sources(written, study)
    assert written.SOPInstanceUID == edition_of().uid("saliency")
    mapping = written.SharedFunctionalGroupsSequence[0].RealWorldValueMappingSequence[0]
    values = written.pixel_array * mapping.RealWorldValueSlope + mapping.RealWorldValueIntercept
    assert positions(written, np.argwhere(values > 0.999)) == pytest.approx(
        np.array([point]), abs=0.11
    )
    lit = positions(written, np.argwhere(values > 0)) - point
    assert (lit >= np.array([-9, -15, -9]) - 0.11).all() and (lit <= [15.11, 9.11, 15.11]).all()
    assert values[values > 0].min() == pytest.approx(0.2) and values.any(axis=(1, 2)).all()
    run("paramap2itkimage", "--inputDICOM", tmp_path / "map.dcm", "--outputDirectory", tmp_path)
    image = sitk.ReadImage(tmp_path / "pmap.nrrd")
    assert np.array_equal(sitk.GetArrayFromImage(image), values)
    if not tilted(scan):
        (hottest,) = np.argwhere(values > 0.999)[:, ::-1].tolist()
        assert image.TransformIndexToPhysicalPoint(hottest) == pytest.approx(point, abs=0.11)


def test_the_seg_lies_on_its_sources_and_the_sr_is_valid(source, tmp_path):
    study, scan, point = source
    grid = Grid((20, 20, 20), (1, 1, 1))
    affine = grid.affine
    affine[:3, 3] += point
    mask, _ = volumes.mask_from(grid.ellipsoid((0, 0, 0), (7.3,) * 3), affine, scan, point)
    edition = edition_of(Finding(key="1", kind="tumour", mask=mask))
    evidence = Evidence(anchor=edition.result.basis.anchor, scan=scan)
    images = StudyImages({evidence.anchor.study_uid or "": study}, None)
    made = documents.render(edition, evidence, images, CATALOGUE)
    seg = verified(made.seg, tmp_path / "seg.dcm")
    assert_lies_on_its_sources(seg, study)
    points = positions(seg, np.argwhere(seg.pixel_array))
    assert points.mean(axis=0) == pytest.approx(point, abs=0.2)
    if not tilted(scan):
        run(
            "segimage2itkimage", "--inputDICOM", tmp_path / "seg.dcm", "--outputDirectory", tmp_path
        )
        read = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "1.nrrd"))
        assert np.count_nonzero(read) == len(points)
    report = verified(made.sr, tmp_path / "sr.dcm")
    assert seg.SOPInstanceUID in str(report) and report.StudyInstanceUID == seg.StudyInstanceUID


def test_the_hot_cell_lies_on_the_pixel_that_simpleitk_puts_there(shared, tmp_path):
    folder = shared / "studies/mr-prostate-ProstateX-0000/t2-axial"
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder))
    image = sitk.ReadImage(files)
    point = image.TransformIndexToPhysicalPoint((170, 210, 8))
    study = study_at(folder)
    made = saliency_map(edition_of(), opened(study)[0], study, hot_at(point), PROSTATE)
    written = verified(encoded(made), tmp_path / "map.dcm")
    (brightest,) = np.argwhere(written.pixel_array == written.pixel_array.max())
    derivation = written.PerFrameFunctionalGroupsSequence[brightest[0]].DerivationImageSequence[0]
    assert brightest[1:].tolist() == [210, 170]
    assert derivation.SourceImageSequence[0].ReferencedSOPInstanceUID == (
        dcmread(files[8]).SOPInstanceUID
    )


def test_saliency_from_outside_the_scan_is_refused(tmp_path):
    study = study_of(tmp_path, GENERATED["ct"]())
    with pytest.raises(NotScored, match="outside the scan"):
        saliency_map(edition_of(), opened(study)[0], study, hot_at((0, 0, 400)), PROSTATE)
