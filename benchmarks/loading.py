"""Times the loading of a 300-slice CT, beside SimpleITK. It needs the test extra and dcmtk.

    python benchmarks/loading.py [--rounds 3] [--slices 300]

Each reader starts from a folder, reads every header, orders the slices and gives Hounsfield units.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import imagecodecs
import numpy as np
import SimpleITK as sitk
from pydicom import dcmread, uid
from pydicom.encaps import encapsulate

from gateway.demo import phantoms
from gateway.dicom.series import read_slices
from gateway.dicom.studies import Identity, assemble, read_files
from gateway.routing.scans import main_scan
from inference.geometry import Array

DCMTK = {
    "plain": ["dcmconv"],
    "RLE": ["dcmcrle"],
    "JPEG Lossless": ["dcmcjpeg", "+e1"],
    "JPEG-LS": ["dcmcjpls"],
}


def ours(folder: Path) -> Array:
    study = assemble("", read_files([folder]), lambda _: Identity(None, ""))
    scan, _ = main_scan(study)
    assert scan
    return read_slices(study, scan.slices)


def theirs(folder: Path) -> Array:
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder))
    return sitk.GetArrayFromImage(sitk.ReadImage(files))


def convert(syntax: str, source: Path, target: Path) -> None:
    if syntax in DCMTK:
        subprocess.run([*DCMTK[syntax], source, target], check=True)
        return
    dataset = dcmread(source)
    stream = imagecodecs.jpeg2k_encode(dataset.pixel_array, 0, codecformat="j2k", bitspersample=12)
    dataset.PixelData, dataset["PixelData"].VR = encapsulate([bytes(stream)]), "OB"
    dataset.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless
    dataset.save_as(target)


def timed(read: Callable[[Path], Array], folder: Path) -> tuple[tuple[float, float], Array]:
    # Headers are remembered by a file's time of change, so no round gains from the one before.
    for path in folder.iterdir():
        path.touch()
    cpu, wall = time.process_time(), time.perf_counter()
    voxels = read(folder)
    return (time.process_time() - cpu, time.perf_counter() - wall), voxels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--slices", type=int, default=300)
    options = parser.parse_args()
    grid = phantoms.Grid((options.slices, 512, 512), (1, 0.7, 0.7))
    print("Median seconds   ours: CPU   wall   SimpleITK: CPU   wall")
    with tempfile.TemporaryDirectory() as root:
        source, folder = Path(root, "source"), Path(root, "converted")
        source.mkdir()
        folder.mkdir()
        for image in phantoms.abdomen({"PatientID": "P1"}, [], grid).slices:
            image.save_as(source / f"{image.SOPInstanceUID}.dcm", enforce_file_format=True)
        for syntax in (*DCMTK, "JPEG 2000"):
            for path in source.iterdir():
                convert(syntax, path, folder / path.name)
            times = []
            for _ in range(options.rounds):
                (own, voxels), (other, expected) = timed(ours, folder), timed(theirs, folder)
                assert np.array_equal(voxels, expected)
                times.append((*own, *other))
            row = "{:16}{:10.2f}{:7.2f}{:17.2f}{:7.2f}"
            print(row.format(syntax, *np.median(times, axis=0)), flush=True)


if __name__ == "__main__":
    main()
