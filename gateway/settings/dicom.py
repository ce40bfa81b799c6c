"""The `[dicom]` section: the listener, and its peers."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    IPvAnyNetwork,
    ValidationInfo,
    field_validator,
    model_validator,
)

from gateway.settings.credentials import Auth, Tls
from gateway.settings.fields import (
    EHR,
    AeTitle,
    Duration,
    Name,
    Port,
    Section,
    System,
    Url,
    is_private_channel,
    listed,
    shaped,
    unique,
)
from gateway.settings.limits import Limits

Summary = Literal["image", "pdf"]


class DicomWeb(Section):
    url: Url
    auth: Auth | None = None
    tls: Tls = Tls()

    @model_validator(mode="after")
    def _private(self) -> Self:
        if self.auth and not is_private_channel(self.url):
            raise ValueError("url must be https, since credentials are sent to it")
        return self


class Peer(Section):
    """`token` names the API token with which it sends by STOW-RS."""

    name: Name
    ae_title: AeTitle
    host: Annotated[str, shaped(r"[\w.:-]+", "give a host name or an IP address")]
    port: Port
    patient_id_system: System | None = None
    accept_from: tuple[IPvAnyNetwork, ...] = ()
    tls: Tls | None = None
    # The name in its certificate, if that is not `host`.
    certificate_name: str | None = None
    token: Name | None = None
    dicomweb: DicomWeb | None = None
    send_with: Literal["c-store", "stow"] = "c-store"
    query_with: Literal["c-find", "qido", "none"] = "c-find"
    retrieve_with: Literal["c-move", "c-get", "wado", "none"] = "c-move"
    commitment: bool = False
    summary: Annotated[tuple[Summary, ...], BeforeValidator(listed)] = ()
    rejection_notes: bool = False

    @model_validator(mode="after")
    def _web_is_declared(self) -> Self:
        web = {self.send_with, self.query_with, self.retrieve_with} & {"stow", "qido", "wado"}
        if web and not self.dicomweb:
            raise ValueError(f"{min(web)} needs dicomweb.url")
        return self


class Dicom(Section):
    ae_title: AeTitle = "ONCOGATE"
    host: str = "127.0.0.1"
    port: Port = 11112
    quiet_period: Duration = "5s"  # type: ignore[assignment]
    tls: Tls | None = None
    limits: Limits = Limits()
    peers: tuple[Peer, ...] = ()

    @field_validator("peers", mode="before")
    @classmethod
    def _own_certificate(cls, peers: Any, info: ValidationInfo) -> Any:
        """A peer's `tls = true` stands for the listener's files."""

        def filled(peer: Any) -> Any:
            if not (isinstance(peer, dict) and isinstance(peer.get("tls"), bool)):
                return peer
            if peer["tls"] and not info.data.get("tls"):
                raise ValueError("tls = true needs a [dicom.tls] section")
            return peer | {"tls": info.data["tls"] if peer["tls"] else None}

        return [*map(filled, peers)] if isinstance(peers, list | tuple) else peers

    @field_validator("peers")
    @classmethod
    def _distinct(cls, peers: tuple[Peer, ...]) -> tuple[Peer, ...]:
        unique("name", [EHR, *(peer.name for peer in peers)])
        unique("ae_title", (peer.ae_title for peer in peers))
        return peers
