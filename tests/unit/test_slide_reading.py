"""Every way to store a slide gives the pixels that went in, or is refused by name."""

import copy
from functools import partial

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image
from pydicom import uid

from gateway.demo import slides
from gateway.dicom.microscopy import code, item
from gateway.dicom.preparation import preparation, stain_name
from gateway.dicom.slides import open_slide, slides_of
from gateway.dicom.tiffs import open_tiff
from inference.errors import NotScored, Waiting
from inference.slides.levels import Reader
from tests import slides as made

PIXELS, FRAME = made.section(), (64, 96)
TILES = made.cut(PIXELS, *FRAME)
JPEG = partial(imagecodecs.jpeg8_encode, level=98, subsampling="444")
J2K = partial(imagecodecs.jpeg2k_encode, codecformat="j2k", reversible=True)


def ycbcr(tile):
    return np.asarray(Image.fromarray(tile).convert("YCbCr"))


def unmarked(jpeg):
    """Without its first segment, JFIF's or Adobe's, and with numbers for its components' names."""
    bare = jpeg[:2] + jpeg[4 + int.from_bytes(jpeg[4:6]) :]
    at, scan, bare = bare.index(b"\xff\xc0"), bare.index(b"\xff\xda"), bytearray(bare)
    bare[at + 10 : at + 19 : 3] = bare[scan + 5 : scan + 11 : 2] = b"\1\2\3"
    return bytes(bare)


def error(found, expected=PIXELS):
    return np.abs(found.astype(int) - expected).mean()


def whole(level):
    return Reader(level).read(0, 0, level.height, level.width)


def test_the_real_slide_reads_as_openslide_reads_its_svs(shared):
    with openslide.open_slide(shared / made.SVS) as reference:
        expected = np.asarray(reference.read_region((0, 0), 0, reference.dimensions))[..., :3]
    with open_tiff(shared / made.SVS, False) as tiff:
        assert tiff.microns == 0.499 and np.array_equal(whole(tiff.levels[0]), expected)
    study = made.study_at(shared / "studies/slides/cmu-1-dicom")
    (slide,), notes = slides_of(study)
    assert (slide.width, slide.height, slide.microns, notes) == (2220, 2967, 0.499, [])
    with open_slide(study, slide) as image:
        assert [level.scale for level in image.levels] == [1, 2, 4, 8]
        # It was compressed a second time. One pixel's shift would double the error.
        assert error(whole(image.levels[0]), expected) < 4


@pytest.mark.parametrize(
    ("syntax", "colour", "encode", "more", "within"),
    [
        (uid.ExplicitVRLittleEndian, "RGB", np.ndarray.tobytes, {}, 0),
        (uid.ImplicitVRLittleEndian, "RGB", np.ndarray.tobytes, {}, 0),
        (uid.ExplicitVRLittleEndian, "YBR_FULL", lambda t: ycbcr(t).tobytes(), {}, 2),
        (
            uid.ExplicitVRLittleEndian,
            "RGB",
            lambda tile: np.moveaxis(tile, 2, 0).tobytes(),
            {"PlanarConfiguration": 1},
            0,
        ),
        (uid.JPEGBaseline8Bit, "YBR_FULL_422", JPEG, {"fragments": 3}, 2),
        (uid.JPEGBaseline8Bit, "YBR_FULL", lambda tile: unmarked(JPEG(tile)), {}, 2),
        (uid.JPEGBaseline8Bit, "RGB", JPEG, {}, 2),
        (uid.JPEGBaseline8Bit, "RGB", lambda t: unmarked(JPEG(t, outcolorspace="RGB")), {}, 2),
        (uid.JPEG2000Lossless, "YBR_RCT", partial(J2K, mct=True), {"fragments": 2}, 0),
        (uid.JPEG2000Lossless, "YBR_FULL", partial(J2K, mct=True), {}, 0),
        (uid.JPEG2000Lossless, "RGB", partial(J2K, mct=False), {}, 0),
        (uid.JPEG2000Lossless, "YBR_FULL", lambda tile: J2K(ycbcr(tile), mct=False), {}, 2),
        (uid.JPEGLSLossless, "RGB", imagecodecs.jpegls_encode, {}, 0),
    ],
)
def test_each_encoding_gives_the_same_pixels(tmp_path, syntax, colour, encode, more, within):
    frames = [bytes(encode(tile)) for tile in TILES.values()]
    more = more | {"PhotometricInterpretation": colour}
    dataset = made.instance(PIXELS.shape, FRAME, frames, syntax, **more)
    assert error(made.pixels_of(made.study_of(tmp_path, dataset))) <= within


@pytest.mark.parametrize("undefined_length", [False, True])
def test_sparse_frames_lie_where_they_say(tmp_path, undefined_length):
    places = [(128, 192), (0, 0), (70, 10), (200, 301)]
    expected, frames, listed = np.full_like(PIXELS, 255), [], []
    for top, left in places:
        part = np.s_[top : top + 64, left : left + 96]
        expected[part] = PIXELS[part]
        for depth in (2.0, 1.0, 0.0):
            frames.append((PIXELS[part] * (depth == 1)).tobytes())
            listed.append(made.position(top, left, depth + top))
    sparse = {
        "DimensionOrganizationType": "TILED_SPARSE",
        "PerFrameFunctionalGroupsSequence": listed,
    }
    dataset = made.instance(PIXELS.shape, FRAME, frames, **sparse)
    dataset["PerFrameFunctionalGroupsSequence"].is_undefined_length = undefined_length
    assert np.array_equal(made.pixels_of(made.study_of(tmp_path, dataset)), expected)


def test_a_concatenation_of_focal_planes_gives_the_middle_one_once_it_is_whole(tmp_path):
    frames = [(tile * sharp).tobytes() for sharp in (0, 1, 0) for tile in TILES.values()]
    parts, shared = [], {"ConcatenationUID": "1.2.3", "TotalPixelMatrixFocalPlanes": 3}
    for start, stop in ((30, 40), (0, 30), (40, 75)):
        more = shared | {"ConcatenationFrameOffsetNumber": start, "like": parts and parts[0]}
        parts.append(made.instance(PIXELS.shape, FRAME, frames[start:stop], **more))
    found, (note,) = slides_of(made.study_of(tmp_path, *parts[:2]))
    assert not found and note.endswith("it has 40 frames where its size needs 75")
    assert np.array_equal(made.pixels_of(made.study_of(tmp_path, *parts)), PIXELS)


def test_labels_and_levels_of_another_area_are_never_tiled(tmp_path):
    finest, label = made.plain(PIXELS), ["ORIGINAL", "PRIMARY", "LABEL", "NONE"]
    others = [
        made.plain(PIXELS[::2, ::2], like=finest, microns=1),
        made.plain(PIXELS[:40:4, ::4], like=finest, microns=2),
        made.plain(PIXELS[::-1], like=finest, microns=0.1, ImageType=label),
    ]
    study = made.study_of(tmp_path, others[2])
    assert "no whole-slide image of tissue" in slides_of(study)[1][0]
    study = made.study_of(tmp_path, *others, finest)
    (slide,), notes = slides_of(study)
    with open_slide(study, slide) as image:
        assert [level.scale for level in image.levels] == [1, 2] and not notes
        assert np.array_equal(whole(image.levels[0]), PIXELS)
    assert (slide.source.reference, slide.source.date) == (finest.SeriesInstanceUID, "2020-04-20")


def test_slides_that_share_a_series_are_told_apart(tmp_path):
    first = made.plain(PIXELS)
    second = made.plain(PIXELS[:200], like=first, ContainerIdentifier="B")
    found, _ = slides_of(made.study_of(tmp_path, first, second))
    assert sorted(slide.height for slide in found) == [200, 300]
    assert len({slide.series_uid for slide in found}) == 2
    assert {slide.source.reference for slide in found} == {first.SeriesInstanceUID}
    second.SpecimenDescriptionSequence[0].SpecimenShortDescription = "left kidney biopsy"
    found, (note,) = slides_of(made.study_of(tmp_path, first, second))
    assert not found and "mixes different specimens" in note


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"NumberOfOpticalPaths": 2}, "it has 2 optical paths"),
        ({"PhotometricInterpretation": "MONOCHROME2"}, "8-bit MONOCHROME2, not 8-bit colour"),
        ({"SharedFunctionalGroupsSequence": []}, "it states no pixel spacing"),
        ({"microns": 500}, "500 µm, is not that of a slide"),
        ({"Rows": 0}, "missing or malformed"),
        ({"syntax": uid.RLELossless}, "RLE Lossless, is not read"),
    ],
)
def test_what_cannot_be_tiled_is_named(tmp_path, changes, reason):
    found, (note,) = slides_of(made.study_of(tmp_path, made.plain(PIXELS, **changes)))
    assert not found and note.endswith(reason)


def test_damaged_and_vanished_slides_give_no_pixels(tmp_path):
    frames = [bytes(JPEG(tile)) for tile in TILES.values()]
    for damaged in (frames[7][:900], b"\xff\xd8\xff" + bytes(99) + b"\xff\xd9"):
        spoilt = [*frames[:7], damaged, *frames[8:]]
        dataset = made.instance(PIXELS.shape, FRAME, spoilt, uid.JPEGBaseline8Bit)
        study = made.study_of(tmp_path, dataset)
        with pytest.raises(NotScored, match="row 1, column 2 cannot be decoded"):
            made.pixels_of(study)
    path = tmp_path / "0.dcm"
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(NotScored, match=r"cut short|of its 25 frames"):
        made.pixels_of(study)
    other = made.study_of(tmp_path, made.plain(PIXELS))
    with pytest.raises(Waiting), open_slide(other, slides_of(study)[0][0]):
        pass


def test_a_resend_clashes_only_if_its_frames_differ(tmp_path, monkeypatch):
    monkeypatch.setattr("gateway.dicom.studies.decode", None)
    first = made.plain(PIXELS)
    again = copy.deepcopy(first)
    again.AccessionNumber = "A2"
    assert not made.study_of(tmp_path, first, again).clashes
    again.PixelData = again.PixelData[:-1] + b"\1"
    assert made.study_of(tmp_path, first, again).clashes


@pytest.mark.parametrize(
    ("substances", "name"),
    [
        (["hematoxylin stain", "water soluble eosin stain"], "he"),
        (["H & E"], "he"),
        (["h-e"], "he"),
        (["Haematoxylin and eosin"], "he"),
        (["hematoxylin stain", "Ki-67"], "ki-67"),
        (["H&E", "saffron stain"], "saffron"),
        (["hematoxylin stain"], "hematoxylin"),
        (["phosphotungstic acid-hematoxylin stain", "eosin"], "phosphotungstic-acid-hematoxylin"),
        ([], None),
    ],
)
def test_stains_are_named(substances, name):
    assert stain_name(substances) == name


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("FFPE HE TP DX1", ("he", False)),
        ("Frozen HE TP TS1", ("he", True)),
        ("kidney_H&E, not frozen", ("he", False)),
        ("IHC, see H&E", ("ihc", False)),
        ("he has a mass", (None, False)),
    ],
)
def test_wording_stands_in_for_codes(words, expected):
    assert preparation(item(SeriesDescription=words)) == expected


def test_codes_count_before_wording():
    generated = slides.slide({"SeriesDescription": "H&E"}, size=32, stain="PAS", frozen=True)
    assert preparation(generated.instances[0]) == ("pas", True)
    kind = item(SpecimenTypeCodeSequence=code("309059004", "SCT", ""))
    assert preparation(item(SpecimenDescriptionSequence=[kind])) == (None, True)


@pytest.mark.parametrize(
    ("options", "within"),
    [
        ({"compression": "jpeg", "compressionargs": {"level": 98}}, 4),
        ({"compression": "lzw", "predictor": True, "bigtiff": True}, 0),
        ({"compression": "zlib", "tile": None, "rowsperstrip": 32, "byteorder": ">"}, 0),
        ({"compression": 33005, "compressionargs": {"reversible": True}}, 0),
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.5}, "resolution": (1, 1)}, 0),
    ],
)
def test_each_kind_of_tiff_gives_the_same_pixels(tmp_path, options, within):
    spooled = made.write_tiff(tmp_path / "a.tif", PIXELS, **options).rename(tmp_path / "a")
    with open_tiff(spooled, False) as tiff:
        assert tiff.microns == 0.5 and error(whole(tiff.levels[0])) <= within


def test_an_svs_pyramid_in_ycbcr_jpeg_2000_reads_as_openslide_reads_it(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.svs") as file:
        options = {"description": "Aperio Image Library\n|MPP = 0.2527", "metadata": None}
        for scale in (1, 0, 4):
            pixels = PIXELS[:: scale or 10, :: scale or 10]
            frames = (J2K(ycbcr(tile), mct=False) for tile in made.cut(pixels, 64, 64).values())
            tiled = {"shape": pixels.shape, "dtype": "u1", "tile": (64, 64), "compression": 33003}
            file.write(frames if scale else pixels, **options | (tiled if scale else {}))
    with (
        open_tiff(tmp_path / "a.svs", False) as tiff,
        openslide.OpenSlide(tmp_path / "a.svs") as ref,
    ):
        assert tiff.microns == 0.2527
        assert tuple(level.scale for level in tiff.levels) == ref.level_downsamples == (1, 4)
        expected = np.asarray(ref.read_region((0, 0), 0, ref.dimensions))[..., :3]
        assert error(whole(tiff.levels[0]), expected) < 1


def test_an_ndpi_reads_as_openslide_reads_it(tmp_path):
    pixels = made.section(256, 512)
    planes = [(20, -1200, pixels // 2), (20, 0, pixels), (20, 1200, pixels // 3)]
    planes += [(5, depth, plane[::4, ::4]) for _, depth, plane in planes]
    path = made.write_ndpi(tmp_path / "a.ndpi", [*planes, (-1, 0, pixels[:40, :192])], 0.4545)
    with openslide.OpenSlide(path) as reference:
        assert reference.properties["openslide.vendor"] == "hamamatsu"
        expected = np.asarray(reference.read_region((0, 0), 0, (512, 256)))[..., :3]
    with open_tiff(path.rename(tmp_path / "a"), True) as tiff:
        assert tiff.microns == pytest.approx(0.4545, abs=1e-4)
        assert [level.scale for level in tiff.levels] == [1, 4]
        assert np.array_equal(whole(tiff.levels[0]), expected)
        assert error(whole(tiff.levels[1]), pixels[::4, ::4]) < 5
