"""The time from the end of an association to the published result, by how a study is found whole.

    python -m benchmarks.completeness [ROUNDS]

One service has the same Orthanc as three peers, which take turns.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx

from gateway.demo import phantoms
from gateway.demo.records import SYSTEM, bundle
from tests.servers import Orthanc
from tests.servers.oncogate import OncoGate
from tests.ward import RIGHT, kidney_record

WAYS = ("c-find", "qido", "none")
GRID = phantoms.Grid((100, 128, 128), (1.5, 2.5, 2.5))
SETTINGS = """
[dicom]
port = {service.dicom_port}
[http]
port = {service.http_port}
[ehr]
folder = "ehr"
patient_id_system = "{system}"
[[routes]]
name = "kidney"
model = "kidney-survival"
match = {{ Modality = "CT" }}
mode = "live"
"""
PEER = """
[[dicom.peers]]
name = "{way}"
ae_title = "{way}"
host = "127.0.0.1"
port = {pacs.dicom_port}
dicomweb.url = "{pacs.url}/dicom-web"
patient_id_system = "{system}"
query_with = "{way}"
"""


def wait_s(pacs: Orthanc, service: OncoGate, way: str, who: str) -> float:
    (service.folder / "ehr" / f"{who}.json").write_text(json.dumps(bundle(*kidney_record(who))))
    phantom = phantoms.abdomen({"PatientID": who, "StudyDate": "20200310"}, [(RIGHT, 33)], GRID)
    pacs.upload(*phantom.slices, phantoms.outline(phantom))
    published = service.log().count("revision.published")
    with httpx.Client(base_url=pacs.url, timeout=120, trust_env=False) as client:
        found = client.post("/tools/find", json={"Level": "Study", "Query": {"PatientID": who}})
        order = {"Resources": found.json(), "LocalAet": way, "Synchronous": True}
        client.post("/modalities/oncogate/store", json=order).raise_for_status()
    closed = time.monotonic()
    while service.log().count("revision.published") == published:
        time.sleep(0.02)
    return time.monotonic() - closed


def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        service = OncoGate(Path(name) / "oncogate")
        options = {"forwards": False, "dicomweb": True, "DicomCheckCalledAet": False}
        with Orthanc(Path(name) / "pacs", service.dicom_port, **options) as pacs:
            peers = "".join(PEER.format(way=way, pacs=pacs, system=SYSTEM) for way in WAYS)
            service.config.write_text(SETTINGS.format(service=service, system=SYSTEM) + peers)
            with service:
                wait_s(pacs, service, WAYS[0], "WARM")
                times = [
                    [wait_s(pacs, service, way, f"P{turn}-{way}") for way in WAYS]
                    for turn in range(rounds)
                ]
    for way, seconds in zip(WAYS, zip(*times, strict=True), strict=True):
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"query_with = {way:7} median {statistics.median(seconds):.2f} s ({spread})")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
