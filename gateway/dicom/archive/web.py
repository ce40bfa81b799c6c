"""QIDO-RS and WADO-RS (PS3.18 sections 10.6 and 10.4)."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

import httpx
from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_VR, tag_for_keyword

from gateway.dicom import multipart, web_client
from gateway.dicom.archive import terms
from gateway.dicom.archive.terms import Find, Level, NotRetrieved, Request, Sink, Truncated
from gateway.dicom.refusals import OUT_OF_RESOURCES, Refused
from gateway.errors import Outage
from gateway.settings import Peer

PAGE = 1000
MAX_PAGE_BYTES = 64 << 20
# As it is stored, so that nothing is decompressed or loses precision on the way.
ACCEPT = 'multipart/related; type="application/dicom"; transfer-syntax=*'
_ENCODED = re.compile(r"[^\w.~,*?/-]+", re.ASCII)
_PATHS = {
    "STUDY": ("studies", "StudyInstanceUID"),
    "SERIES": ("studies/{StudyInstanceUID}/series", "SeriesInstanceUID"),
    "IMAGE": ("studies/{StudyInstanceUID}/series/{SeriesInstanceUID}/instances", "SOPInstanceUID"),
}


class _Invalid(Outage):
    pass


@dataclass(frozen=True)
class Web:
    peer: Peer

    @contextmanager
    def finding(self, timeout_s: float) -> Iterator[Find]:
        with web_client.connected(self.peer) as client:
            client.timeout = httpx.Timeout(timeout_s)
            yield partial(self._find, client)

    def retrieve(self, request: Request, sink: Sink) -> None:
        series = f"studies/{request.study}/series/{request.series}"
        refusals: list[Refused] = []
        with web_client.connected(self.peer) as client:
            client.timeout = httpx.Timeout(terms.RETRIEVE_TIMEOUT_S)
            for path in [f"{series}/instances/{uid}" for uid in request.instances] or [series]:
                with client.stream("GET", path, headers={"Accept": ACCEPT}) as reply:
                    refusals += self._take(reply, sink)
        if refusals:
            raise refusals[0]

    def _find(
        self, client: httpx.Client, level: Level, keys: Mapping[str, str]
    ) -> Iterator[Dataset]:
        found = False
        for match in self._pages(client, level, keys):
            found = True
            yield match
        # Orthanc 1.10 does not decode a query, and would say that there is no such patient.
        loose = {k: _ENCODED.sub("*", v) for k, v in keys.items()}
        if not found and loose != keys:
            with suppress(_Invalid):
                yield from self._pages(client, level, loose)

    def _pages(
        self, client: httpx.Client, level: Level, keys: Mapping[str, str]
    ) -> Iterator[Dataset]:
        """Servers cap a page without saying so, so only one with nothing new is the last."""
        template, unique = _PATHS[level]
        query = [(k, v) for k, v in keys.items() if v and f"{{{k}}}" not in template]
        query += [("includefield", ",".join(_tag(k) for k, v in keys.items() if not v))]
        seen, offset = set[str](), 0
        while offset <= terms.MAX_MATCHES:
            paging = [("limit", str(PAGE)), ("offset", str(offset))]
            page, more = self._page(client, template.format(**keys), [*query, *paging], level)
            try:
                matches = [_dataset(item, keys) for item in page]
            except (AttributeError, TypeError, ValueError):
                raise Outage(f"{self.peer.name} gave a match that cannot be read") from None
            # An archive may hold one study under two patients.
            named = {f"{m.get(unique)} {m.get('PatientID')}": m for m in matches}
            new = {name: match for name, match in named.items() if name not in seen}
            if not new:
                if more or len(page) >= PAGE:
                    raise Truncated(f"{self.peer.name} has more matches, and does not page to them")
                return
            yield from new.values()
            seen |= new.keys()
            offset += len(page)
        raise Outage(f"{self.peer.name} gave more than {terms.MAX_MATCHES} matches")

    def _page(
        self, client: httpx.Client, path: str, query: list[tuple[str, Any]], level: Level
    ) -> tuple[list[Any], bool]:
        """The matches, and whether the server says that there are more."""
        url = f"{path}?{urlencode(query, quote_via=quote, safe=',*?/')}"
        with client.stream("GET", url, headers={"Accept": web_client.DICOM_JSON}) as reply:
            if reply.status_code == 400:
                raise _Invalid(f"{self.peer.name} answered a query with HTTP 400")
            if reply.status_code == 413:
                raise Truncated(f"{self.peer.name} answered HTTP 413")
            # Some answer so for a study that they lack. A wrong URL shows at the study level.
            if reply.status_code == 204 or (reply.status_code == 404 and level != "STUDY"):
                return [], False
            content = bytearray()
            for chunk in web_client.check(self.peer, reply).iter_bytes():
                content += chunk
                if len(content) > MAX_PAGE_BYTES:
                    raise Outage(f"{self.peer.name} gave a page of over {MAX_PAGE_BYTES} bytes")
        try:
            if isinstance(page := json.loads(content), list):
                return page, "additional results" in reply.headers.get("Warning", "")
        except (ValueError, RecursionError):
            pass
        raise Outage(f"{self.peer.name} did not answer in DICOM JSON; check dicomweb.url")

    def _take(self, reply: httpx.Response, sink: Sink) -> list[Refused]:
        name, refusals = self.peer.name, []
        if reply.status_code in (204, 400, 404, 406, 410, 500):
            raise NotRetrieved(f"{name} answered a retrieval with HTTP {reply.status_code}")
        web_client.check(self.peer, reply)

        content_type = reply.headers.get("Content-Type", "")
        try:
            for part in multipart.parts(content_type, reply.iter_bytes(), sink.spool, sink.limit):
                try:
                    sink.take(part)
                except Refused as refusal:
                    refusals.append(refusal)
        except ValueError:
            raise NotRetrieved(f"{name} gave an answer that is cut short, or not DICOM") from None
        except OSError:
            raise Refused(OUT_OF_RESOURCES, "Not stored") from None
        if reply.status_code == 206:
            raise NotRetrieved(f"{name} gave only part of a series")
        return refusals


def _tag(keyword: str) -> str:
    return f"{tag_for_keyword(keyword):08X}"


def _dataset(item: dict[str, Any], keys: Mapping[str, str]) -> Dataset:
    """Only what was asked for is read, so that a fault in anything else does no harm."""
    dataset = Dataset()
    for keyword in keys:
        found = item.get(_tag(keyword)) or item.get(_tag(keyword).lower()) or {}
        value = "\\".join(str(one) for one in found.get("Value") or () if one is not None)
        vr = dictionary_VR(keyword)
        dataset.add(DataElement(keyword, vr, value or None, validation_mode=config.IGNORE))
    return dataset
