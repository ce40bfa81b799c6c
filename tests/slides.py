"""Slides of known pixels in each format, and a textbook Macenko to compare with."""

import copy
import datetime as dt
import struct
from io import BytesIO

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from gateway.demo import slides
from gateway.dicom.microscopy import item
from gateway.dicom.slides import open_slide, slides_of
from gateway.dicom.studies import Identity, assemble, read_files
from gateway.edition import Edition
from inference.slides.levels import Level, Pyramid, Reader
from inference.values import Anchor, Basis, Result, Subject

PATIENT = {"PatientID": "P1", "StudyDate": "20200420"}
SVS = "studies/slides/cmu-1-small-region.svs"


def section(height=300, width=420, seed=0):
    return slides.section(max(height, width), 0.5, 0.3, seed)[0][:height, :width].copy()


def cut(pixels, height, width):
    """Frames by row and column, padded with black."""
    margins = ((0, -len(pixels) % height), (0, -pixels.shape[1] % width), (0, 0))
    padded = np.pad(pixels, margins)
    return {
        (top // height, left // width): padded[top : top + height, left : left + width].copy()
        for top in range(0, len(pixels), height)
        for left in range(0, pixels.shape[1], width)
    }


def in_memory(pixels, microns=0.5, scales=(1,), frame=(64, 96)):
    def level(scale):
        shrunk = np.asarray(Image.fromarray(pixels).reduce(scale))
        frames = cut(shrunk, *frame)
        size = (shrunk.shape[1], len(shrunk))
        return Level(*size, scale, frame[1], frame[0], lambda *place: frames[place])

    return Pyramid(microns, [level(scale) for scale in scales])


def instance(shape, frame, encoded, syntax=uid.ExplicitVRLittleEndian, like=None, **attributes):
    """A level of this shape with these encoded frames; `like` is another of the same slide."""
    dataset = copy.deepcopy(like) if like else slides.slide(PATIENT, size=32).instances[0]
    dataset.SOPInstanceUID, dataset.file_meta.TransferSyntaxUID = uid.generate_uid(), syntax
    dataset.TotalPixelMatrixRows, dataset.TotalPixelMatrixColumns = shape[:2]
    (dataset.Rows, dataset.Columns), dataset.NumberOfFrames = frame, len(encoded)
    dataset.PhotometricInterpretation = "RGB"
    fragments, microns = attributes.pop("fragments", 1), attributes.pop("microns", 0.5)
    measures = dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    measures.PixelSpacing = [microns / 1000] * 2
    content = (
        encapsulate(encoded, fragments, has_bot=False)
        if syntax.is_compressed
        else b"".join(encoded)
    )
    dataset.add_new("PixelData", "OB", content)
    dataset.update(item(**attributes))
    return dataset


def plain(pixels, frame=(64, 96), **attributes):
    encoded = [tile.tobytes() for tile in cut(pixels, *frame).values()]
    return instance(pixels.shape, frame, encoded, **attributes)


def position(top, left, depth=0.0):
    place = item(
        RowPositionInTotalImagePixelMatrix=top + 1,
        ColumnPositionInTotalImagePixelMatrix=left + 1,
        ZOffsetInSlideCoordinateSystem=depth,
    )
    return item(PlanePositionSlideSequence=[place])


def study_at(*paths):
    return assemble("", read_files(paths), lambda _: Identity(None, ""))


def study_of(folder, *datasets):
    for number, dataset in enumerate(datasets):
        dataset.save_as(folder / f"{number}.dcm", enforce_file_format=True)
    return study_at(folder)


def pixels_of(study, level=0):
    (slide,), _ = slides_of(study)
    with open_slide(study, slide) as image:
        own = image.levels[level]
        return Reader(own).read(0, 0, own.height, own.width)


def write_tiff(path, pixels, microns=0.5, **options):
    dots = 10000 / microns
    usual = {"tile": (64, 64), "resolution": (dots, dots), "resolutionunit": "CENTIMETER"}
    tifffile.imwrite(path, pixels, **usual | {"photometric": "rgb"} | options)
    return path


def write_ndpi(path, planes, microns=0.5):
    """As openslide.org/formats/hamamatsu describes it: each of `planes`, a magnification, a depth
    and pixels, is one JPEG with restart markers, and offsets between directories have 64 bits."""
    content, link = bytearray(b"II*\0" + bytes(8)), 4
    for power, depth, pixels in planes:
        file = BytesIO()
        options = {"quality": 95, "subsampling": 0, "restart_marker_blocks": 8}
        Image.fromarray(pixels).save(file, "JPEG", **options)
        jpeg, (height, width) = file.getvalue(), pixels.shape[:2]
        scan = jpeg.index(b"\xff\xda") + 14
        restarts = [
            at + 2
            for at in range(scan, len(jpeg) - 1)
            if jpeg[at] == 255 and jpeg[at + 1] >> 3 == 26
        ]
        dots = round(10000 / microns * abs(power) / planes[0][0])
        tags = [
            (256, "I", [width]), (257, "I", [height]), (258, "H", [8, 8, 8]), (259, "H", [7]),
            (262, "H", [6]), (271, "c", [bytes([c]) for c in b"Hamamatsu\0"]),
            (273, "I", [len(content)]), (277, "H", [3]), (278, "I", [height]),
            (279, "I", [len(jpeg)]), (282, "Q", [dots | 1 << 32]), (283, "Q", [dots | 1 << 32]),
            (296, "H", [3]), (65420, "I", [1]), (65421, "f", [power]), (65424, "i", [depth]),
            (65426, "I", [scan, *restarts]),
        ]  # fmt: skip
        content += jpeg + bytes(len(jpeg) % 2)
        directory = struct.pack("<H", len(tags))
        for tag, kind, values in tags:
            packed = struct.pack(f"<{len(values)}{kind}", *values)
            value = packed.ljust(4, b"\0") if len(packed) <= 4 else struct.pack("<I", len(content))
            content += packed if len(packed) > 4 else b""
            number = {"c": 2, "H": 3, "I": 4, "Q": 5, "i": 9, "f": 11}[kind]
            directory += struct.pack("<HHI", tag, number, len(values)) + value
        content[link : link + 8] = struct.pack("<Q", len(content))
        link = len(content) + len(directory)
        content += directory + bytes(8 + 4 * len(tags))
    path.write_bytes(content)
    return path


def write_links(path, *rows):
    usual = {"patient_id": "P1", "date": "2020-04-20", "specimen": "right kidney resection"}
    rows = [usual | {"stain": "H&E"} | row for row in rows]
    columns = list({column: None for row in rows for column in row})
    lines = [columns, *([row.get(column, "") for column in columns] for row in rows)]
    path.write_text("\n".join(map(",".join, lines)), "utf-8")


def write_giant(folder, scales):
    """100,000 x 80,000 pixels at 0.5 µm, with tissue over all but a margin of an eighth."""
    random, first = np.random.default_rng(0), None
    patch = slides.section(1024, 0.5, 0.3, 0)[0][256:768, 256:768]
    for scale in scales:
        small = np.tile(np.asarray(Image.fromarray(patch).reduce(scale)), (scale, scale, 1))
        kinds = [np.full_like(patch, 243), *(np.rot90(small, turn) for turn in range(4))]
        encoded = [bytes(imagecodecs.jpeg8_encode(np.ascontiguousarray(k), 30)) for k in kinds]
        shape = (80000 // scale, 100000 // scale)
        rows, columns = ((np.arange(-(-side // 512)) + 0.5) * 512 / side for side in shape)
        inside = (abs(rows[:, None] - 0.5) < 0.375) & (abs(columns - 0.5) < 0.375)
        frames = [encoded[k] for k in (inside * random.integers(1, 5, inside.shape)).ravel()]
        level = instance(shape, (512, 512), frames, uid.JPEGBaseline8Bit, first, microns=scale / 2)
        level.save_as(folder / f"{scale}.dcm", enforce_file_format=True)
        del level.PixelData
        first = level


def edition(revision=1):
    listed = ("modalities", "missing_modalities", "used", "assumed", "missing", "notes")
    empty = dict.fromkeys((*listed, "conditions"), ())
    basis = Basis.model_construct(subject=Subject(), anchor=Anchor(organ="kidney"), **empty)
    result = Result.model_construct(model="fusion", version=1, basis=basis, findings=())
    return Edition("case", revision, "final", dt.datetime(2020, 5, 1, tzinfo=dt.UTC), result)


def textbook_stains(pixels):
    """Algorithm 1 of Macenko et al. (2009), by singular values and least squares."""
    density = -np.log((pixels.reshape(-1, 3).astype(float) + 1) / 240)
    stained = density[~(density < 0.15).any(axis=1)]
    plane = np.linalg.svd(stained - stained.mean(axis=0), full_matrices=False)[2][:2].T
    plane *= np.sign(plane.sum(axis=0))
    x, y = (stained @ plane).T
    ends = [plane @ (np.cos(a), np.sin(a)) for a in np.percentile(np.arctan2(y, x), (1, 99))]
    vectors = np.array(ends if ends[0][0] > ends[1][0] else ends[::-1]).T
    amounts = np.linalg.lstsq(vectors, density.T, rcond=None)[0]
    return vectors, np.percentile(amounts, 99, axis=1)


def textbook_normalised(pixels, vectors, peaks):
    density = -np.log((pixels.reshape(-1, 3).astype(float) + 1) / 240)
    amounts = np.linalg.lstsq(vectors, density.T, rcond=None)[0]
    amounts *= (np.array([1.9705, 1.0308]) / peaks)[:, None]
    target = np.array([[0.5626, 0.2159], [0.7201, 0.8012], [0.4062, 0.5581]])
    return (240 * np.exp(-target @ amounts)).clip(0, 255).T.reshape(pixels.shape).astype(np.uint8)
