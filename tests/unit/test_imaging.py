"""Reading MR, enhanced and ultrasound series, and choosing one of a study's."""

import re
import subprocess

import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import Dataset, dcmread
from pydicom.uid import UltrasoundMultiFrameImageStorage

from gateway.demo import pelvis, phantoms, records
from gateway.demo.phantoms import BLADDER, PROSTATE, Grid
from gateway.dicom.acquisition import weighting
from gateway.dicom.writing import FINDINGS
from gateway.fhir.catalogue import Catalogue
from gateway.routing import lesions
from gateway.routing.imaging import scan_for
from gateway.routing.scans import main_scan, marked_scan
from gateway.settings import Vocabulary
from inference import volumes
from inference.errors import NotScored, Waiting
from inference.geometry import transform
from inference.values import Anchor, Evidence
from inference.volumes import SeriesSpec, VolumeSpec
from tests.scans import PATIENT, SITTING, enhanced, opened, study_at, study_of
from tests.servers.process import program

CATALOGUE = Catalogue(Vocabulary(patient_id_system=records.SYSTEM))
GRID, FINER = Grid((8, 32, 32), (4, 2, 2)), Grid((12, 32, 32), (3, 2, 2))
AT = (10, 6, 4)
TUMOUR = [(AT, 14)]


def kind(modality, weighting=None, around="lesion_or_centre", **more):
    return SeriesSpec(modality=modality, weighting=weighting, around=around, **more)


def choose(study, *kinds, organ="prostate"):
    """The scan, the centre of its region, and the notes on faults."""
    spec, seen = VolumeSpec(series=kinds), lesions.find(study, organ, CATALOGUE)
    scan, notes = scan_for(study, spec, seen)
    evidence = Evidence(
        anchor=Anchor(organ=organ), scan=scan, marks=seen.marks, outlines=seen.outlines
    )
    notes = [n for n in notes if not (scan and re.search("chosen|and the model takes [A-Z]", n))]
    return scan, volumes.centre(spec, evidence), " ".join(notes)


def mr(name, grid=GRID, sitting=SITTING, **more):
    return pelvis.mr(sitting | {"SeriesDescription": name}, TUMOUR, grid, **more)


@pytest.mark.parametrize("make", [phantoms.abdomen, pelvis.mr])
def test_an_enhanced_image_reads_as_its_slices_do(tmp_path, make):
    slices = make(PATIENT, TUMOUR, GRID).slices
    for slope, one in enumerate(slices, start=1):
        one.RescaleSlope, one.RescaleIntercept = slope, -7
    expected = np.stack([one.pixel_array * float(one.RescaleSlope) - 7 for one in slices])
    parts = [enhanced([slices[n] for n in part]) for part in ((6, 0, 3, 5), (7, 2, 1, 4))]
    study_of(tmp_path, parts)
    for path in tmp_path.iterdir():
        subprocess.run([program("dcmcjpeg"), "+e1", path, path], check=True)
    scan, read = opened(study_at(tmp_path))
    assert scan.slices[0] == f"{parts[0].SOPInstanceUID}#2" and scan.modality == slices[0].Modality
    assert np.array(scan.affine) == pytest.approx(GRID.affine)
    assert np.array_equal(read(scan.slices), expected)


def test_the_real_enhanced_ct_lies_where_simpleitk_says_but_is_a_perfusion_map(shared, tmp_path):
    path = shared / "studies/single/enhanced-ct.dcm"
    scan, read = opened(study_at(path))
    with pytest.raises(NotScored, match="not in Hounsfield units"):
        read(scan.slices)
    assert "not in Hounsfield units" in choose(study_at(path), kind("CT"))[2]

    dataset = dcmread(path)
    dataset.SharedFunctionalGroupsSequence[0].PixelValueTransformationSequence[0].RescaleType = "HU"
    scan, read = opened(study_of(tmp_path, [dataset]))
    image = sitk.ReadImage(str(path))
    first = scan.slices.index(f"{dataset.SOPInstanceUID}#1")
    assert np.array_equal(read(scan.slices)[first], sitk.GetArrayFromImage(image)[0])
    assert transform(scan.affine, (first, 8, 9)) == pytest.approx(
        image.TransformIndexToPhysicalPoint((9, 8, 0))
    )


@pytest.mark.parametrize("pack", [list, lambda slices: [enhanced(slices)]])
def test_of_several_b_values_the_highest_is_read_once_it_is_whole(tmp_path, pack):
    one_series = SITTING | {"SeriesInstanceUID": "2.25.3"}
    low, high = (
        pelvis.mr(one_series | {"DiffusionBValue": b}, [], GRID, weighting="dwi", seed=b).slices
        for b in (50, 800)
    )
    scan, read = opened(study_of(tmp_path / "whole", pack(low + high)))
    assert np.array_equal(read(scan.slices), [one.pixel_array for one in high])
    with pytest.raises(Waiting, match="highest b-value"):
        opened(study_of(tmp_path / "part", pack(low + high[:-1])))


def test_an_inverted_mr_reads_as_the_plain_one(tmp_path):
    slices = mr("t2").slices
    expected = np.stack([one.pixel_array for one in slices])
    for one in slices:
        one.set_pixel_data(4095 - one.pixel_array, "MONOCHROME1", 12)
    scan, read = opened(study_of(tmp_path, slices))
    assert np.array_equal(read(scan.slices), expected)


@pytest.mark.parametrize(
    ("description", "timing", "image_type", "expected"),
    [
        ("Ax prostate", (4000, 110, "SE"), "ORIGINAL", "t2"),
        ("eT2W_TSE", None, "ORIGINAL", "t2"),
        ("LAVA", (4, 2, "GR"), "ORIGINAL", "t1"),
        ("T2 tra", (500, 10, "SE"), "ORIGINAL", None),
        ("t2_trufi_cor", (4, 2, "GR"), "ORIGINAL", None),
        ("Cor", (5000, 70, "IR"), "ORIGINAL", None),
        ("T12 level", None, "ORIGINAL", None),
        ("T2 map", (3000, 90, "SE"), "DERIVED", None),
        ("Ax DWI with ADC", (3000, 70, "EP"), "ORIGINAL", "dwi"),
        ("Apparent Diffusion Coefficient (mm2/s)", (3000, 70, "EP"), "DERIVED", "adc"),
        ("Exponential Apparent Diffusion Coefficient", (3000, 70, "EP"), "DERIVED", None),
    ],
)
def test_weighting(description, timing, image_type, expected):
    image = Dataset()
    image.SeriesDescription, image.ImageType = description, [image_type, "PRIMARY"]
    if timing:
        image.RepetitionTime, image.EchoTime, image.ScanningSequence = timing
    assert weighting(image) == expected


def test_each_real_prostate_series_is_found_by_its_weighting(shared):
    study = study_at(shared / "studies/mr-prostate-ProstateX-0000")
    chosen = [choose(study, kind("MR", "t1"), kind("MR", w))[0] for w in ("t2", "adc", "dwi")]
    assert [scan.description[-4:] for scan in chosen] == ["_tra", "_ADC", "BVAL"]
    scan, _, notes = choose(study, kind("MR", "t1"), kind("CT"))
    assert scan is None and notes.count("and the model takes T1 MR or CT") == 3


@pytest.mark.parametrize("depth", [1, 3])
def test_an_outline_on_the_real_adc_places_the_region_on_the_t2(shared, tmp_path, depth):
    folder = shared / "studies/mr-prostate-ProstateX-0000"
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder / "adc"))
    image = sitk.ReadImage(files)
    lesion = np.zeros(image.GetSize()[::-1], bool)
    lesion[9 - depth // 2 : 10 + depth // 2, 60:67, 40:45] = True
    drawn = phantoms.Phantom(GRID, [dcmread(file) for file in files], [lesion])
    study_of(tmp_path, [phantoms.outline(drawn, site=PROSTATE)])
    scan, centre, notes = choose(study_at(folder, tmp_path), kind("MR", "t2", "lesion"))
    assert (scan.description, notes) == ("t2_tse_tra", "")
    assert centre == pytest.approx(image.TransformIndexToPhysicalPoint((42, 63, 9)), abs=0.06)


def test_the_real_kidney_region_lies_on_the_series_that_was_outlined(shared):
    study = study_at(shared / "studies/ct-kidney-KiTS-00000")
    scan, centre, notes = choose(study, kind("CT", around="lesion"), organ="kidney")
    assert len(scan.slices) == 102 and centre is not None and not notes


@pytest.mark.parametrize(("organ", "site"), [("prostate", PROSTATE), ("bladder", BLADDER)])
@pytest.mark.parametrize("multiframe", [False, True])
@pytest.mark.parametrize("drawing", ["outline", "mark"])
def test_the_series_that_a_reader_drew_on_wins(tmp_path, organ, site, multiframe, drawing):
    drawn = mr("drawn")
    if multiframe:
        drawn = phantoms.Phantom(GRID, [enhanced(drawn.slices)], drawn.lesions)
    read = (
        phantoms.outline(drawn, site=site)
        if drawing == "outline"
        else phantoms.mark(drawn, AT, finding=FINDINGS["tumour"], site=site)
    )
    study = study_of(tmp_path, [*drawn.slices, *mr("finer", FINER).slices, read])
    scan, centre, notes = choose(study, kind("MR", "t2", "lesion"), organ=organ)
    assert (scan.description, centre, notes) == ("drawn", AT, "")
    assert choose(study, kind("MR", around="lesion"), organ="kidney")[0] is None


def test_the_specs_order_comes_first_and_takes_the_lesion_along(tmp_path):
    adc = mr("adc", weighting="adc")
    datasets = [*adc.slices, *mr("t2").slices, *mr("t2 finer", FINER).slices]
    study = study_of(tmp_path, [*datasets, phantoms.outline(adc, site=PROSTATE)])
    scan, centre, notes = choose(study, kind("MR", "t2"), kind("MR", "adc"))
    assert (scan.description, centre, notes) == ("t2 finer", AT, "")
    scan, _, notes = choose(study, kind("MR", "t2", max_slice_spacing_mm=2), kind("MR", "adc"))
    assert scan.description == "adc" and "3.00 mm apart" in notes


def test_an_incomplete_series_is_not_replaced_in_silence(tmp_path):
    gapped, other = mr("gapped", FINER), mr("other")
    study = study_of(tmp_path / "gap", [*gapped.slices[:2], *gapped.slices[8:], *other.slices])
    scan, _, notes = choose(study, kind("MR", "t2"))
    assert scan.description == "other" and '"gapped" was not used: slices are missing' in notes

    outline = phantoms.outline(gapped, site=PROSTATE)
    absent = study_of(tmp_path / "absent", [*other.slices, outline])
    assert "drawn on has not arrived" in choose(absent, kind("MR"))[2]
    short = study_of(tmp_path / "short", [*gapped.slices[:8], outline])
    assert "runs past the edge" in choose(short, kind("MR"))[2]


def test_a_lesion_is_not_carried_into_another_frame_of_reference(tmp_path):
    moved = mr("adc", sitting=PATIENT, weighting="adc")
    outline = phantoms.outline(moved, site=PROSTATE)
    study = study_of(tmp_path, [*moved.slices, *mr("t2").slices, outline])
    scan, centre, notes = choose(study, kind("MR", "t2"), kind("MR", "adc"))
    assert (scan.description, centre) == ("adc", AT) and "another frame of reference" in notes


def test_an_ultrasound_volume_takes_its_own_outline_and_no_other(tmp_path):
    volume, other = pelvis.ultrasound(SITTING, [((-12, 6, 3), 14)]), mr("t2")
    elsewhere = [*other.slices, phantoms.outline(other, site=PROSTATE)]
    study = study_of(tmp_path / "foreign", [*volume.slices, *elsewhere])
    scan, centre, notes = choose(study, kind("US"))
    assert scan.modality == "US" and np.array(scan.affine) == pytest.approx(volume.grid.affine)
    assert centre == pytest.approx((0, 0, 0), abs=1) and "its middle was taken" in notes

    study = study_of(tmp_path / "own", [*volume.slices, phantoms.outline(volume, site=PROSTATE)])
    scan, centre, notes = choose(study, kind("US", around="lesion"))
    assert (centre, notes) == ((-12, 6, 3), "")
    assert np.array_equal(opened(study)[1](scan.slices), volume.slices[0].pixel_array)


def test_a_probes_coordinates_give_no_side(tmp_path):
    volume = pelvis.ultrasound(PATIENT, [((33, 0, 0), 8)])
    study = study_of(tmp_path, [*volume.slices, phantoms.outline(volume)])
    assert lesions.find(study, "kidney", CATALOGUE).sides == {None}


def test_a_flat_ultrasound_or_a_loop_is_no_volume(shared, tmp_path):
    def reason(name, dataset):
        scan, _, notes = choose(study_of(tmp_path / name, [dataset]), kind("US"))
        return scan or notes

    flat = dcmread(shared / "studies/single/ultrasound.dcm")
    assert "a 2D ultrasound image is no volume" in reason("flat", flat)
    flat.SOPClassUID = UltrasoundMultiFrameImageStorage
    assert "cine loop is no volume" in reason("loop", flat)
    (volume,) = pelvis.ultrasound(PATIENT, [], GRID).slices
    for groups in volume.PerFrameFunctionalGroupsSequence:
        groups.PlanePositionVolumeSequence[0].ImagePositionVolume = [0.0, 0.0, 0.0]
    assert "cine loop of one plane" in reason("still", volume)
    del volume.PerFrameFunctionalGroupsSequence[3].PlanePositionVolumeSequence
    assert "no usable position" in reason("unplaced", volume)
    del volume.PerFrameFunctionalGroupsSequence
    assert "not described, or damaged" in reason("damaged", volume)


def test_files_that_are_gone_give_a_note(tmp_path):
    study = study_of(tmp_path, mr("t2").slices)
    for path in tmp_path.iterdir():
        path.unlink()
    assert "cannot be read" in choose(study, kind("MR", "t2"))[2]


@pytest.mark.parametrize("make", [pelvis.mr, pelvis.ultrasound])
def test_the_ct_segmenters_take_neither_mr_nor_ultrasound(tmp_path, make):
    phantom = make(PATIENT, TUMOUR, GRID)
    study = study_of(tmp_path, [*phantom.slices, phantoms.mark(phantom, AT)])
    assert main_scan(study)[0] is None
    with pytest.raises(NotScored, match="the series is not CT"):
        marked_scan(study, lesions.find(study, "lung", CATALOGUE))
