"""Durable intake of a 300-slice CT, side by side with Orthanc.

    python -m benchmarks.intake DATA [ROUNDS]

dcmtk's storescu sends the same uncompressed files to both servers, which take turns to go first.
Orthanc syncs its files, and it and the sender have TCP_NODELAY. The first round is not counted.
Set TMPDIR to measure another disk.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from pydicom import Dataset, dcmread
from pydicom.uid import ExplicitVRLittleEndian, generate_uid

from gateway.dicom.pixels import decode
from tests.servers import Orthanc
from tests.servers.oncogate import OncoGate
from tests.servers.process import Server

SLICES, ASSOCIATIONS, SOURCE = 300, (1, 4), "studies/ct-chest-LIDC-IDRI-0001/ct"


def uncompressed(path: Path) -> Dataset:
    dataset = dcmread(path)
    dataset.PixelData = decode(dataset).astype("<i2").tobytes()
    dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OW", False
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    return dataset


def new_study(sources: list[Dataset], folder: Path) -> list[Path]:
    """Real headers and pixels, under UIDs that neither server has seen."""
    study, series = generate_uid(), generate_uid()
    for index in range(SLICES):
        dataset = sources[index % len(sources)]
        dataset.StudyInstanceUID, dataset.SeriesInstanceUID = study, series
        dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = generate_uid()
        dataset.ImagePositionPatient[2], dataset.InstanceNumber = -2.5 * index, index + 1
        dataset.save_as(folder / f"{index}.dcm", enforce_file_format=True)
    return [folder / f"{index}.dcm" for index in range(SLICES)]


def cpu_s(server: Server) -> float:
    fields = Path(f"/proc/{server._process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def send(server: Server, title: str, files: list[Path], associations: int) -> tuple[float, float]:
    """Instances a second, and the server's CPU milliseconds for each."""
    calling = "ORTHANC" if title == "ONCOGATE" else "ONCOGATE"
    # Not the Python script of the same name, which pynetdicom installs.
    command = ["/usr/bin/storescu", "-R", "-aet", calling, "-aec", title]
    os.sync()
    start, before = time.perf_counter(), cpu_s(server)
    senders = [
        subprocess.Popen(
            [*command, "127.0.0.1", str(server.dicom_port), *files[index::associations]],
            env=os.environ | {"TCP_NODELAY": "1"},
        )
        for index in range(associations)
    ]
    if any([sender.wait() for sender in senders]):  # noqa: C419 - all of them must end
        raise SystemExit(f"{title} did not store every instance")
    return SLICES / (time.perf_counter() - start), (cpu_s(server) - before) * 1000 / SLICES


def spread(values: list[float], digits: int) -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def main(data: Path, rounds: int) -> None:
    sources = [uncompressed(path) for path in sorted((data / SOURCE).iterdir())]
    rows = []
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        ours = OncoGate(folder / "oncogate")
        theirs = Orthanc(folder / "orthanc", ours.dicom_port, False, SyncStorageArea=True)
        servers = [("ONCOGATE", ours.configure(theirs.dicom_port, routes="")), ("ORTHANC", theirs)]
        # Routing a study would otherwise take CPU time from whichever server is next.
        ours.config.write_text(ours.config.read_text().replace('"1s"', '"1d"'))
        with ours, theirs:
            for count in ASSOCIATIONS:
                runs = []
                for turn in range(rounds + 1):
                    files, order = new_study(sources, folder), servers[:: -1 if turn % 2 else 1]
                    run = {title: send(server, title, files, count) for title, server in order}
                    runs.append((*run["ONCOGATE"], *run["ORTHANC"]))
                rate, cpu, their_rate, their_cpu = map(list, zip(*runs[1:], strict=True))
                ratios = [a / b for a, b in zip(rate, their_rate, strict=True)]
                cells = (spread(rate, 0), spread(their_rate, 0), spread(ratios, 2))
                rows.append((str(count), *cells, spread(cpu, 1), spread(their_cpu, 1)))
    print(f"Median and range of {rounds} rounds, on {os.cpu_count()} cores.\n")
    print("| Associations | OncoGate, a second | Orthanc | Ratio | OncoGate, CPU ms | Orthanc |")
    for row in (["---"] * 6, *rows):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 7)
