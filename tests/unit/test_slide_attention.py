"""Attention maps, as a validator, an independent reader and a PACS see them."""

import subprocess
from io import BytesIO

import highdicom as hd
import numpy as np
import pytest

from gateway.demo import slides
from gateway.dicom import sending
from gateway.dicom.attention import attention_maps
from gateway.dicom.headers import read_header
from gateway.dicom.microscopy import item
from gateway.dicom.slides import slides_of
from gateway.settings import Peer
from inference.errors import Waiting
from inference.heat import Attention, Heat
from tests import slides as made
from tests.servers.orthanc import Orthanc
from tests.servers.process import free_port, program
from tests.ward import encoded

PIXELS = made.section(1500, 2100)


def maps(study, number=0, revision=1, cell=100.5):
    (slide,), _ = slides_of(study)
    weights = np.zeros((int(slide.height / cell), int(slide.width / cell)))
    weights[1, 3], weights[2, 0] = 0.5, 0.1
    attention = Attention(series_uid=slide.series_uid, cell_pixels=cell, heat=Heat.pack(weights))
    return attention_maps(made.edition(revision), study, attention, number)


@pytest.fixture
def linked(tmp_path):
    (folder := tmp_path / "linked").mkdir()
    link = {"file": "a.tif", "issuer": "HÔPITAL", "sex": "F", "birth_date": "1960-01-15"}
    made.write_links(folder / "links.csv", link)
    return made.study_at(made.write_tiff(folder / "a.tif", PIXELS, tile=(256, 256)))


@pytest.fixture
def source():
    origin = item(XOffsetInSlideCoordinateSystem=12.5, YOffsetInSlideCoordinateSystem=40.25)
    placed = {
        "TotalPixelMatrixOriginSequence": [origin],
        "ImageOrientationSlide": [0, 1, 0, -1, 0, 0],
    }
    (dataset,) = slides.slide(made.PATIENT | placed, size=600, microns=0.25).instances
    # This dciodvfy is older than the attribute.
    del dataset.SyntheticData
    return dataset


def test_the_map_lies_on_its_source(tmp_path, source):
    source.SyntheticData = "YES"
    (written,) = maps(made.study_of(tmp_path, source))
    for keyword in ("PatientID", "StudyInstanceUID", "FrameOfReferenceUID", "SyntheticData"):
        assert written[keyword] == source[keyword]
    assert read_header(written).ours
    seg = hd.seg.segread(BytesIO(encoded(written)))
    weights = seg.get_total_pixel_matrix()[..., 0]
    assert np.unique(weights) == pytest.approx([0, 0.2, 1])
    on_slide = hd.spatial.ImageToImageTransformer.for_images(
        seg, source, for_total_pixel_matrix_from=True, for_total_pixel_matrix_to=True
    )
    hot = np.argwhere(weights == 1)[:, ::-1]
    corners = on_slide(np.array([hot.min(axis=0), hot.max(axis=0) + 1], float))
    # The reader takes the shared origin for a pixel's centre: half of a map's pixel, 1/32 cell.
    assert corners == pytest.approx(np.array([[3, 1], [4, 2]]) * 100.5, abs=100.5 / 32)


def test_a_slide_from_a_folder_gets_one_overview_for_all_its_maps(linked):
    overview, written = maps(linked)
    assert (overview.PatientID, overview.IssuerOfPatientID) == ("P1", "HÔPITAL")
    assert overview.StudyInstanceUID == written.StudyInstanceUID == linked.headers[0].study_uid
    for keyword in ("FrameOfReferenceUID", "TotalPixelMatrixOriginSequence"):
        assert overview[keyword] == written[keyword]
    assert read_header(overview).ours
    shown = hd.imread(BytesIO(encoded(overview))).get_total_pixel_matrix(apply_icc_profile=False)
    assert np.abs(shown - PIXELS.reshape(500, 3, 700, 3, 3).mean(axis=(1, 3))).max() <= 1.5
    assert overview.ImagedVolumeWidth == pytest.approx(2100 * 0.0005)
    last = written.PerFrameFunctionalGroupsSequence[-1].PlanePositionSlideSequence[0]
    to_slide = hd.spatial.PixelToReferenceTransformer.for_image(
        written, for_total_pixel_matrix=True
    )
    stated = [last.XOffsetInSlideCoordinateSystem, last.YOffsetInSlideCoordinateSystem, 0]
    assert to_slide(np.array([[256, 0]]))[0] == pytest.approx(stated)
    later, other = maps(linked, revision=2), maps(linked, number=1)
    assert encoded(later[0]) == encoded(overview) and encoded(maps(linked)[1]) == encoded(written)
    assert len({each.SeriesInstanceUID for each in (written, later[1], other[1])}) == 3


def test_a_slide_that_has_left_its_study_gets_no_map(linked):
    attention = Attention(series_uid="1.2", cell_pixels=9, heat=Heat.pack(np.ones((2, 2))))
    with pytest.raises(Waiting):
        attention_maps(made.edition(), linked, attention, 0)


def test_the_objects_are_valid_and_a_pacs_stores_them(tmp_path, shared, linked, source):
    (folder := tmp_path / "dicom").mkdir()
    real = made.study_at(shared / "studies/slides/cmu-1-dicom")
    written = [*maps(linked), *maps(made.study_of(folder, source), 1), *maps(real, 2)]
    for dataset in (source, *written):
        (path := tmp_path / "written.dcm").write_bytes(encoded(dataset))
        verdict = subprocess.run([program("dciodvfy"), path], capture_output=True, text=True)
        lines = verdict.stderr.splitlines()
        assert {"Segmentation", "VLWholeSlideMicroscopyImage"} & set(lines)
        assert [line for line in lines if "Error" in line] == []
    with Orthanc(tmp_path / "pacs", free_port()) as pacs:
        peer = Peer(name="pacs", ae_title="ORTHANC", host="127.0.0.1", port=pacs.dicom_port)
        for dataset in written:
            sending.send("ONCOGATE", peer, [dataset])
        assert [len(pacs.instances(modality)) for modality in ("SM", "SEG")] == [1, 3]
