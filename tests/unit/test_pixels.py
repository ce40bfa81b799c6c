"""Pixel values in every transfer syntax, and pixels that are damaged or too many."""

import copy
import struct
import subprocess
import tracemalloc

import imagecodecs
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import Dataset, dcmread, uid
from pydicom.encaps import encapsulate, get_frame

from gateway.dicom import pixels
from gateway.dicom.studies import Identity, assemble, read_files
from inference.errors import NotScored
from tests.scans import SAMPLES, changed, ct, enhanced, filled, mr, study_at, study_of, voxels_of
from tests.servers.process import program
from tests.ward import encoded

DCMTK = {
    uid.ImplicitVRLittleEndian: "dcmconv +ti",
    uid.ExplicitVRLittleEndian: "dcmconv +te",
    uid.ExplicitVRBigEndian: "dcmconv +tb",
    uid.DeflatedExplicitVRLittleEndian: "dcmconv +td",
    uid.RLELossless: "dcmcrle",
    uid.JPEGLossless: "dcmcjpeg +el +sv 6",
    uid.JPEGLosslessSV1: "dcmcjpeg +e1 +fs 1 -ot",
    uid.JPEGLSLossless: "dcmcjpls",
}
# Neither dcmtk nor any other installed program writes these. HTJ2K is encoded by OpenJPH, and
# decoded by OpenJPEG.
CODECS = {
    uid.JPEG2000Lossless: lambda frame: imagecodecs.jpeg2k_encode(frame, 0, codecformat="j2k"),
    uid.JPEG2000: lambda frame: imagecodecs.jpeg2k_encode(frame, 0, codecformat="jp2"),
    **dict.fromkeys(
        (uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K),
        lambda frame: imagecodecs.htj2k_encode(frame, reversible=True),
    ),
}
LOSSY = {
    uid.JPEGBaseline8Bit: ("dcmcjpeg +eb +un", "dcmdjpeg"),
    uid.JPEGExtended12Bit: ("dcmcjpeg +ee +un", "dcmdjpeg"),
    uid.JPEGLSNearLossless: ("dcmcjpls +en +un", "dcmdjpls"),
}
COMPRESSED = [uid.RLELossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000, uid.HTJ2K]
NOISE = np.random.default_rng(0).integers(0, 4096, (2, 33, 47))


def run(command, path):
    name, *options = command.split()
    subprocess.run([program(name), *options, path, path], check=True)


def stored_in(syntax, folder, datasets):
    folder.mkdir(exist_ok=True)
    for number, dataset in enumerate(copy.deepcopy(datasets)):
        if syntax in CODECS:
            frames = dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
            dataset.PixelData = encapsulate([CODECS[syntax](frame) for frame in frames])
            dataset.file_meta.TransferSyntaxUID, dataset["PixelData"].VR = syntax, "OB"
        (path := folder / f"{number}.dcm").write_bytes(encoded(dataset))
        if syntax in DCMTK:
            run(DCMTK[syntax], path)
        assert dcmread(path).file_meta.TransferSyntaxUID == syntax
    return study_at(folder)


def rewritten(folder, change):
    """The study, after the first file's only frame is changed."""
    dataset = dcmread(path := folder / "0.dcm")
    dataset.PixelData = encapsulate([change(get_frame(dataset.PixelData, 0, number_of_frames=1))])
    dataset.save_as(path)
    return study_at(folder)


def table(first, entries, bits=16, unit="HU"):
    item = Dataset()
    item.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries), first, bits])
    item.add_new("LUTData", "OW", np.array(entries, "<u2").tobytes())
    item.ModalityLUTType = unit
    return [item]


def test_every_syntax_that_is_read_is_tested():
    assert {*DCMTK, *CODECS, *LOSSY} == set(pixels.TRANSFER_SYNTAXES)


@pytest.mark.parametrize("syntax", [*DCMTK, *CODECS], ids=lambda syntax: syntax.keyword)
def test_every_lossless_syntax_gives_the_values_of_the_plain_file(tmp_path, syntax):
    signed, unsigned = (NOISE - 2048).astype(np.int16), NOISE.astype(np.uint16)
    # One series: signed in 16 bits, unsigned in 12, and signed in 12 as a multi-frame image.
    slices = ct(signed, RescaleSlope=lambda k: 1 + k, RescaleIntercept=-10)[:1]
    slices += ct(unsigned, bits=12, RescaleSlope=0.5, RescaleIntercept=-1024)[1:]
    frames = ct(signed, bits=12, ImagePositionPatient=lambda k: [-23, -16, 2 + 2 * k])
    study = stored_in(syntax, tmp_path, [*slices, enhanced(frames)])
    expected = [signed[0] - 10, unsigned[1] / 2 - 1024, *signed]
    assert np.array_equal(voxels_of(study), expected)


@pytest.mark.parametrize("syntax", LOSSY, ids=lambda syntax: syntax.keyword)
def test_a_lossy_syntax_gives_what_dcmtk_decodes(tmp_path, syntax):
    stored = (NOISE // 16).astype(np.uint8) if syntax.keyword.endswith("8Bit") else NOISE
    slices = ct(stored, bits=8) if stored.itemsize == 1 else ct(stored.astype(np.uint16), bits=12)
    study_of(tmp_path, slices)
    paths = [tmp_path / f"{one.SOPInstanceUID}.dcm" for one in slices]
    for path in paths:
        run(LOSSY[syntax][0], path)
        assert dcmread(path).file_meta.TransferSyntaxUID == syntax
    ours = voxels_of(study_at(tmp_path))
    for path, plane in zip(paths, ours, strict=True):
        run(LOSSY[syntax][1], path)
        plain = dcmread(path)
        slope = float(plain.RescaleSlope)
        assert plane == pytest.approx(plain.pixel_array * slope + plain.RescaleIntercept, abs=slope)


@pytest.mark.parametrize(
    "name",
    [
        "CT_small.dcm",
        "693_J2KI.dcm",
        "J2K_pixelrep_mismatch.dcm",
        "JPEG2000.dcm",
        "JPGExtended.dcm",
        "JPEGLSNearLossless_16.dcm",
        "image_dfl.dcm",
        "MR_small_RLE.dcm",
        "MR_small_bigendian.dcm",
        "MR_small_implicit.dcm",
        "MR_small_jp2klossless.dcm",
        "MR_small_jpeg_ls_lossless.dcm",
        "MR_small_padded.dcm",
    ],
)
def test_pydicoms_samples_decode_as_in_simpleitk(name):
    path = SAMPLES / name
    with path.open("rb") as file:
        image = pixels.Image(file, name)
        ((_, stored),) = image.frames()
    expected = sitk.GetArrayFromImage(sitk.ReadImage(path))[0]
    rescaled = stored.astype(float) + float(image.attributes.get("RescaleIntercept", 0))
    assert rescaled == pytest.approx(expected, abs=1 if name.startswith("JPG") else 0)


@pytest.mark.parametrize(
    ("stored", "attributes", "expected"),
    [
        # Bits above the stored ones may hold an overlay.
        ([0x8005, 0x0FFF], {"BitsStored": 12, "HighBit": 11}, [5, 4095]),
        ([0x0FFF, 0xF005], {"BitsStored": 12, "HighBit": 11, "PixelRepresentation": 1}, [-1, 5]),
        ([0x0050, 0xFFF0], {"BitsStored": 12, "HighBit": 15}, [5, 4095]),
        ([40000, 3], {"RescaleSlope": -0.5, "RescaleIntercept": 7}, [-19993, 5.5]),
        ([40, 900], {"PhotometricInterpretation": "MONOCHROME1"}, [40, 900]),
        ([3, 10, 12, 99], {"ModalityLUTSequence": table(10, [5, 50, 500])}, [5, 5, 500, 500]),
        (
            [65533, 65535, 0],
            {"ModalityLUTSequence": table(-2, [5, 50, 500]), "PixelRepresentation": 1},
            [5, 50, 500],
        ),
    ],
)
def test_stored_values_become_hounsfield_units(tmp_path, stored, attributes, expected):
    slices = ct(np.array([[stored]] * 2, np.uint16), **attributes)
    assert voxels_of(study_of(tmp_path, slices))[0, 0].tolist() == expected


@pytest.mark.parametrize(
    ("stored", "attributes", "expected"),
    [
        (np.uint16([0, 4000]), {"BitsStored": 12, "HighBit": 11}, [4095, 95]),
        (np.int16([-5, 7]), {}, [4, -8]),
        (np.uint16([0, 1]), {"ModalityLUTSequence": table(0, [5, 50], 8, "US")}, [250, 205]),
    ],
)
def test_monochrome1_mr_is_inverted(tmp_path, stored, attributes, expected):
    slices = mr([[stored]] * 2, PhotometricInterpretation="MONOCHROME1", **attributes)
    assert voxels_of(study_of(tmp_path, slices))[0, 0].tolist() == expected


@pytest.mark.parametrize(
    ("vr", "value", "limit", "expected"),
    [
        ("SS", -2000, None, [-1024, -1600, -1500, 40]),
        ("US", 63536, None, [-1024, -1600, -1500, 40]),
        ("SS", -2000, -1600, [-1024, -1024, -1500, 40]),
        ("SS", -1500, -1600, [-2000, -1024, -1024, 40]),
    ],
)
def test_padding_is_air(tmp_path, vr, value, limit, expected):
    slices = ct([[[-2000, -1600, -1500, 40]]] * 2)
    for one in slices:
        one.add_new("PixelPaddingValue", vr, value)
        one.add_new("PixelPaddingRangeLimit", vr, limit)
    assert voxels_of(study_of(tmp_path, slices))[0, 0].tolist() == expected


def test_water_stays_water_though_the_padding_value_is_zero(tmp_path):
    body = np.pad(np.pad([[0]], 1, constant_values=40), 1)
    slices = ct([body] * 2)
    for one in slices:
        one.add_new("PixelPaddingValue", "SS", 0)
    assert voxels_of(study_of(tmp_path, slices))[0, 2].tolist() == [-1024, 40, 0, 40, -1024]


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"RescaleSlope": None}, "has no rescale"),
        ({"RescaleSlope": 0}, "rescale is zero"),
        ({"ModalityLUTSequence": table(0, [1, 2], unit="OD")}, "not in Hounsfield units"),
        ({"PhotometricInterpretation": "PALETTE COLOR"}, "not grey values"),
        ({"SamplesPerPixel": 3}, "not grey values"),
        ({"BitsStored": 17}, "bit depths contradict"),
        ({"PixelData": None}, "no pixel data"),
        ({"PixelData": b"\0" * 100}, "cut short"),
        ({"Columns": 30}, "more pixel data than"),
        ({"NumberOfFrames": 2}, "several frames, and one position"),
        ({"Rows": 65535, "Columns": 65535}, "voxels to read; the limit is 268,435,456"),
        ({"Rows": 9000, "Columns": 9000}, "pixels a frame; the limit is"),
    ],
)
def test_pixels_that_cannot_be_trusted_give_the_reason(tmp_path, attributes, reason):
    with pytest.raises(NotScored, match=reason):
        voxels_of(study_of(tmp_path, ct(NOISE, **attributes)))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A small series in each kind of encoding, as the bytes of its two files."""
    found = {}
    for syntax in (uid.ExplicitVRLittleEndian, *COMPRESSED):
        stored_in(syntax, folder := tmp_path_factory.mktemp("files"), ct(NOISE))
        found[syntax] = [(folder / f"{number}.dcm").read_bytes() for number in (0, 1)]
    return found


def put(folder, contents):
    for number, content in enumerate(contents):
        (folder / f"{number}.dcm").write_bytes(content)
    return folder


@settings(max_examples=40)
@given(data=st.data(), lost=st.integers(9, 1500))
def test_a_file_that_is_cut_short_gives_no_values(files, tmp_path_factory, data, lost):
    first, second = files[data.draw(st.sampled_from(sorted(files)))]
    folder = put(tmp_path_factory.mktemp("cut"), [first[: -lost - 1], second])
    with pytest.raises(NotScored, match="cannot be decoded"):
        voxels_of(study_at(folder))


@pytest.mark.parametrize("end", [b"", b"\xff\xd9"], ids=["open", "closed"])
@pytest.mark.parametrize("syntax", COMPRESSED, ids=lambda syntax: syntax.keyword)
def test_a_stream_that_is_cut_short_is_not_filled_in(files, tmp_path, syntax, end):
    study = rewritten(put(tmp_path, files[syntax]), lambda data: data[: len(data) // 2] + end)
    with pytest.raises(NotScored, match="cannot be decoded"):
        voxels_of(study)


def test_a_whole_jpeg_stream_may_end_in_mid_grey(tmp_path):
    stored = np.where(np.arange(33)[:, None] < 30, NOISE, -(2**15))
    assert np.array_equal(voxels_of(stored_in(uid.JPEGLosslessSV1, tmp_path, ct(stored))), stored)


@pytest.mark.parametrize(
    ("syntax", "marker", "offset", "size"),
    [
        (uid.JPEGLosslessSV1, b"\xff\xc3", 5, struct.pack(">HH", 65000, 65000)),
        (uid.JPEGLSLossless, b"\xff\xf7", 5, struct.pack(">HH", 65000, 65000)),
        (uid.HTJ2K, b"\xff\x51", 6, struct.pack(">II", 10**6, 10**6)),
    ],
)
def test_a_stream_that_states_a_huge_size_is_not_decoded(
    files, tmp_path, syntax, marker, offset, size
):
    def enlarged(data):
        at = data.index(marker) + offset
        return data[:at] + size + data[at + len(size) :]

    with pytest.raises(NotScored, match="not of the size that it states"):
        voxels_of(rewritten(put(tmp_path, files[syntax]), enlarged))


@pytest.mark.parametrize(("count", "reason"), [(2**31 - 1, "the limit is"), (3, "damaged")])
def test_a_false_frame_count_takes_no_memory(tmp_path, count, reason):
    study = study_of(tmp_path, changed([enhanced(ct(NOISE))], NumberOfFrames=count))
    tracemalloc.start()
    try:
        with pytest.raises(NotScored, match=reason):
            voxels_of(study)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_a_syntax_that_is_not_read_is_named(tmp_path):
    slices = ct(NOISE, PixelData=encapsulate([b"\0\0"]))
    for one in slices:
        one.file_meta.TransferSyntaxUID = uid.MPEG2MPML
    with pytest.raises(NotScored, match="MPEG2 Main Profile / Main Level, is not read"):
        voxels_of(study_of(tmp_path, slices))


def clashes(*folders):
    return assemble("", read_files(folders), lambda _: Identity(None, "")).clashes


@pytest.mark.parametrize(
    "syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.JPEGLSLossless]
)
def test_one_instance_in_two_syntaxes_is_no_clash(tmp_path, syntax):
    images = [enhanced(ct(NOISE)), *ct(NOISE[:1], ModalityLUTSequence=table(0, [1, 2, 300]))]
    images[0].PerFrameFunctionalGroupsSequence[0].add_new(0x00290010, "LO", "A VENDOR")
    images[0].PerFrameFunctionalGroupsSequence[0].add_new(0x00291001, "FD", 1.5)
    images[1].add_new("PixelPaddingValue", "US", 63536)
    study_of(tmp_path / "first", images)
    stored_in(syntax, tmp_path / "second", changed(images, PatientName="Corrected^Name"))
    assert not clashes(tmp_path / "first", tmp_path / "second")


@pytest.mark.parametrize("multiframe", [False, True])
@pytest.mark.parametrize(
    "attributes",
    [
        {"PixelData": filled(7, 1).astype(np.int16).tobytes()},
        {"RescaleIntercept": -1024},
        {"ImagePositionPatient": lambda k: [0, 0, k]},
        {"PixelSpacing": [2, 2]},
        {"FrameOfReferenceUID": "2.25.9"},
    ],
    ids=lambda attributes: next(iter(attributes)),
)
def test_one_uid_with_other_content_is_a_clash(tmp_path, multiframe, attributes):
    for name, change in (("first", {}), ("second", attributes)):
        slices = ct(filled(100, 2), **change)
        image = enhanced(slices) if multiframe else slices[0]
        study_of(tmp_path / name, changed([image], SOPInstanceUID="2.25.7"))
    assert len(clashes(tmp_path / "first", tmp_path / "second")) == 2
