"""Checks of everything that the service depends on, for `doctor` and for the readiness probe."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from sqlalchemy import select

from gateway.dicom import sending
from gateway.errors import GatewayError, Outage, UsageError
from gateway.fhir import genomics
from gateway.fhir.folder import Unreadable
from gateway.routing import slide_folders
from gateway.routing.identity import peer_system
from gateway.settings import Peer
from gateway.site import Site
from gateway.store.spool import LEAST_FREE_BYTES
from inference.errors import InferenceError


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], str]

    def outcome(self) -> tuple[bool, str]:
        try:
            return True, self.run()
        except Unreadable as error:
            return False, error.detail
        except (GatewayError, InferenceError, OSError) as error:
            return False, str(error)
        except Exception as error:
            return False, type(error).__name__


def for_readiness(site: Site) -> list[Check]:
    """Peers are left out: one that is down delays only its own deliveries."""
    parts = {"database": _database, "disk": _disk, "ehr": _ehr, "models": _models}
    return [Check(name, partial(check, site)) for name, check in parts.items()]


def for_doctor(site: Site) -> Iterator[Check]:
    yield Check("routes", partial(_routes, site))
    yield from for_readiness(site)
    yield Check("patient search", partial(_patient_search, site))
    for peer in site.settings.dicom.peers:
        yield Check(f"peer {peer.name}", partial(_peer, site, peer))
    for folder in site.settings.slide_folders:
        yield Check(f"slide folder {folder.name}", partial(slide_folders.check, site, folder))


def _routes(site: Site) -> str:
    site.check_routes()
    if not site.settings.routes:
        raise UsageError("there is no route, so nothing will be scored")
    return ", ".join(f"{route.name} ({route.mode})" for route in site.settings.routes)


def _database(site: Site) -> str:
    with site.database.read() as session:
        session.execute(select(1))
    return site.database.url.get_backend_name()


def _disk(site: Site) -> str:
    tempfile.TemporaryFile(dir=site.settings.data_dir).close()
    free = shutil.disk_usage(site.settings.data_dir).free
    if free < LEAST_FREE_BYTES:
        raise Outage(f"only {free / 2**20:.0f} MiB are free under data_dir")
    return f"{free / 2**30:.0f} GiB free"


def _ehr(site: Site) -> str:
    site.ehr.check()
    if (expression := site.settings.ehr.expression) and expression.table:
        genomics.read_table(expression.table, expression.table.stat().st_ctime_ns)
    return str(site.settings.ehr.url or site.settings.ehr.folder)


def _patient_search(site: Site) -> str:
    """The CapabilityStatement needs no credentials, so only a search shows that they work."""
    site.ehr.patients(site.settings.ehr.patient_id_system, "oncogate-doctor")
    return "allowed"


def _models(site: Site) -> str:
    models = {m.manifest.name: m for route in site.settings.routes for m in site.models(route)}
    ahead = (site.outliner(route) for route in site.settings.routes)
    models |= {outliner.model.manifest.name: outliner.model for outliner in ahead if outliner}
    for model in models.values():
        site.runtime.probe(model)
    names = ", ".join(f"{name} v{model.manifest.version}" for name, model in models.items())
    return f"{names or 'none'} on {site.runtime.name}"


def _peer(site: Site, peer: Peer) -> str:
    sending.echo(site.settings.dicom.ae_title, peer)
    held = (
        ""
        if peer_system(site.settings, peer)
        else "; it has no patient_id_system, so what it sends with no issuer is held"
    )
    return f"answers C-ECHO{held}"
