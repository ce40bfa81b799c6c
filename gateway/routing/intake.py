"""An instance is stored, whichever way it came."""

from io import BytesIO

from gateway import metrics
from gateway.dicom.frames import read_attributes
from gateway.dicom.headers import Header, read_header
from gateway.dicom.refusals import CANNOT_UNDERSTAND, Refused
from gateway.routing.identity import peer_system
from gateway.settings import Peer
from gateway.site import Site
from gateway.store import audit, studies
from gateway.store.spool import Partial


def accept(site: Site, peer: Peer, content: bytes | Partial) -> Header:
    """Checks and stores a DICOM file (PS3.10). Returns once it is durable, or raises `Refused`."""
    with BytesIO(content) if isinstance(content, bytes) else content.open() as file:
        try:
            header = read_header(read_attributes(file))
        except Exception:
            raise Refused(CANNOT_UNDERSTAND, "Unreadable, or lacks a UID") from None
    receive(site, peer, header, content)
    return header


def receive(site: Site, peer: Peer, header: Header, content: bytes | Partial) -> None:
    """Returns once the file, its folder and the database are all on disk."""
    if header.ours:
        with site.database.write() as session:
            audit.record(session, "ignore_own_result", actor=f"peer:{peer.name}")
        return
    take(site, peer.name, peer_system(site.settings, peer), header, content)


def take(
    site: Site, sender: str, system: str | None, header: Header, content: bytes | Partial
) -> None:
    """`sender` is a peer or a slide folder, and `system` that of its IDs with no issuer."""
    digest = site.spool.put(content) if isinstance(content, bytes) else content.keep()
    with site.database.write() as session:
        studies.add_instance(
            session, digest, header, sender, system, site.settings.dicom.quiet_period
        )
    metrics.INSTANCES.labels(sender).inc()
