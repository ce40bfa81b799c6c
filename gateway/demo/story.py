"""The demo: four generated patients go through the real service, over real sockets."""

import json
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

import httpx
from pydicom import Dataset

from gateway import service
from gateway.demo import pacs, phantoms, records
from gateway.dicom import sending
from gateway.errors import Outage
from gateway.fhir.elements import Json
from gateway.routing import views
from gateway.settings import Peer, load
from gateway.site import Site
from gateway.store import tokens
from gateway.store.tables import now

PATIENCE_S = 120
SETTINGS = """\
[dicom]
port = {dicom}
quiet_period = "1s"

[[dicom.peers]]
name = "pacs"
ae_title = "{title}"
host = "127.0.0.1"
port = {pacs}
query_with = "none"
retrieve_with = "none"

[http]
port = {http}

[ehr]
folder = "ehr"
patient_id_system = "{system}"

[[routes]]
name = "kidney"
model = "kidney-survival"
match = {{ Modality = "CT", BodyPartExamined = "ABDOMEN" }}
mode = "live"
send_to = ["pacs"]
recheck_every = "2s"

[[routes]]
name = "lung"
model = "lung-nodule"
match = {{ Modality = "CT", BodyPartExamined = "CHEST" }}
mode = "live"
send_to = ["pacs"]
"""
PATHOLOGY = """\
Procedure: Radical nephrectomy
Specimen laterality: Right
Histologic type: Clear cell renal cell carcinoma
pT category: pT3a
pN category: pN0"""

Show = Callable[[str, list[views.Row]], None]


def _day(days_ago: int) -> str:
    return (now() - timedelta(days_ago)).date().isoformat()


def _free_ports(*names: str) -> dict[str, int]:
    with ExitStack() as stack:
        return {
            n: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for n in names
        }


def _write(path: Path, *resources: Json) -> None:
    hidden = path.with_name(f".{path.name}")
    hidden.write_text(json.dumps(records.bundle(*resources), indent=2), "utf-8")
    hidden.replace(path)


def _records(folder: Path) -> None:
    folder.mkdir()
    _write(
        folder / "patients.json",
        records.patient("DEMO-1", "female", "1961-04-12"),
        records.condition("DEMO-1", "mass", "D41.01", _day(45)),
        records.observation("DEMO-1", "hb", "718-7", _day(42), records.quantity(112, "g/L")),
        records.observation(
            "DEMO-1", "platelets", "777-3", _day(42), records.quantity(310, "10*9/L")
        ),
        records.patient("DEMO-2", "male", "1957-09-30"),
        records.patient("DEMO-3", "male", "1970-02-02"),
    )


def _studies() -> list[Dataset]:
    def patient(number: int) -> dict[str, str]:
        date = _day(40).replace("-", "")
        return {"PatientID": f"DEMO-{number}", "AccessionNumber": f"A{number}", "StudyDate": date}

    kidney = phantoms.abdomen(patient(1), [((-80, 30, 0), 56)])
    lung = phantoms.chest(patient(2), [((62, 10, 0), 14)])
    healthy, stranger = phantoms.abdomen(patient(3), []), phantoms.abdomen(patient(4), [])
    marks = [phantoms.outline(kidney), phantoms.mark(lung, (62, 10, 0))]
    return [*kidney.slices, *lung.slices, *marks, *healthy.slices, *stranger.slices]


def _settled(site: Site, kidney_status: str) -> list[views.Row]:
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        with site.database.read() as session:
            cases = sorted(
                views.list_cases(session, None, None, None, 10), key=lambda c: c["patient_id"]
            )
        states = [case["status"] or case["state"] for case in cases]
        sent = all(delivery["state"] == "sent" for case in cases for delivery in case["deliveries"])
        if sent and states == [kidney_status, "final", "not_scored", "held"]:
            return cases
        time.sleep(0.1)
    raise Outage(f"the demo's results did not come within {PATIENCE_S} s")


@contextmanager
def running(folder: Path, show: Show) -> Iterator[tuple[str, str, Json]]:
    """Yields, once the results are in, a FHIR search's URL, a token, and the search's answer."""
    ports = _free_ports("dicom", "pacs", "http")
    config = folder / "oncogate.toml"
    config.write_text(SETTINGS.format(title=pacs.TITLE, system=records.SYSTEM, **ports), "utf-8")
    _records(folder / "ehr")
    with pacs.receiving(folder / "pacs", ports["pacs"]), service.running(load(config)) as site:
        gateway = Peer(name="oncogate", ae_title="ONCOGATE", host="127.0.0.1", port=ports["dicom"])
        sending.send(pacs.TITLE, gateway, _studies())
        show("The PACS has sent four generated CT studies", _settled(site, "preliminary"))
        _write(
            folder / "ehr/pathology.json", records.report("DEMO-1", "pathology", _day(7), PATHOLOGY)
        )
        show("The pathology report of DEMO-1 has reached the EHR", _settled(site, "final")[:1])
        with site.database.write() as session:
            token = tokens.create(session, "demo", "reader", "demo")
        url = f"http://127.0.0.1:{ports['http']}/fhir/RiskAssessment?patient=DEMO-1"
        reply = httpx.get(url, headers={"Authorization": f"Bearer {token}"}, trust_env=False)
        yield url, token, reply.raise_for_status().json()
