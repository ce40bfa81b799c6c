"""`oncogate.toml`. An unknown or wrong key stops start-up, and the message names it."""

import ipaddress
import os
import re
import tomllib
from collections.abc import Iterable
from datetime import timedelta
from itertools import permutations
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    IPvAnyNetwork,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from gateway.errors import UsageError
from inference.errors import describe
from inference.values import Modality

EHR = "ehr"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _duration(text: Any) -> timedelta:
    match = re.fullmatch(r"(\d{1,5}(?:\.\d+)?) ?([smhd])", text) if isinstance(text, str) else None
    if not match:
        raise ValueError('write a number and s, m, h or d, such as "15m"')
    return timedelta(seconds=float(match[1]) * _SECONDS[match[2]])


def _beside_settings(path: Path, info: ValidationInfo) -> Path:
    return (info.context or Path()) / path.expanduser()


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    return path


def _shaped(pattern: str, advice: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(advice)
        return text

    return AfterValidator(check)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _unique(what: str, names: Iterable[str]) -> None:
    seen = list(names)
    if repeated := {name for name in seen if seen.count(name) > 1}:
        raise ValueError(f"{what} {min(repeated)!r} is used twice")


def is_private_channel(url: str) -> bool:
    """Whether what is sent to this URL is encrypted or stays on this machine."""
    parts = urlsplit(url)
    try:
        return parts.scheme == "https" or ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return parts.hostname == "localhost"


Duration = Annotated[timedelta, BeforeValidator(_duration)]
Location = Annotated[Path, AfterValidator(_beside_settings)]
File = Annotated[Location, AfterValidator(_existing)]
Port = Annotated[int, Field(ge=1, le=65535, strict=True)]
Name = Annotated[str, _shaped(r"[\w.-]{1,64}", "use up to 64 letters, digits, '.', '-' and '_'")]
AeTitle = Annotated[
    str,
    AfterValidator(str.strip),
    _shaped(r"[ -\[\]-~]{1,16}", "an AE title is 1 to 16 ASCII characters, with no backslash"),
]
Url = Annotated[
    str, _shaped(r"https?://[^\s/?#@]+[^\s?#]*", "give an http(s) URL with no user or query")
]
System = Annotated[str, _shaped(r"[A-Za-z][\w+.-]*:\S+", 'give a URI, such as "urn:oid:2.999.1"')]
Code = Annotated[str, _shaped(r"[^\s|]+\|.+", 'write a code as "system|code"')]
Address = Annotated[str, _shaped(r"[^\s/]+:\d{1,5}", 'write "host:port"')]


class Section(BaseModel, frozen=True, extra="forbid", validate_default=True):
    pass


class Peer(Section):
    name: Name
    ae_title: AeTitle
    host: Annotated[str, _shaped(r"[\w.:-]+", "give a host name or an IP address")]
    port: Port
    patient_id_system: System | None = None
    accept_from: tuple[IPvAnyNetwork, ...] = ()


class Dicom(Section):
    ae_title: AeTitle = "ONCOGATE"
    host: str = "127.0.0.1"
    port: Port = 11112
    quiet_period: Duration = "5s"  # type: ignore[assignment]
    peers: tuple[Peer, ...] = ()

    @field_validator("peers")
    @classmethod
    def _distinct(cls, peers: tuple[Peer, ...]) -> tuple[Peer, ...]:
        _unique("name", [EHR, *(peer.name for peer in peers)])
        _unique("ae_title", (peer.ae_title for peer in peers))
        return peers


class SlideFolder(Section):
    name: Name
    path: Location
    patient_id_system: System
    quiet_period: Duration = "60s"  # type: ignore[assignment]


class Http(Section):
    host: str = "127.0.0.1"
    port: Port = 8080
    public_url: Url | None = None
    subscriber_hosts: tuple[Address, ...] = ()


class Secret(Section):
    secret_file: File | None = None
    secret_env: str | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.secret_file is None) == (self.secret_env is None):
            raise ValueError("give one of secret_file and secret_env")
        return self

    def secret(self) -> str:
        """Read at each use, so that a rotated file needs no restart."""
        if self.secret_file:
            return self.secret_file.read_text("utf-8").strip()
        if not (value := os.environ.get(self.secret_env or "")):
            raise UsageError(f"ehr.auth.secret_env: {self.secret_env} is not set")
        return value


class BearerAuth(Secret):
    kind: Literal["bearer"]


class BasicAuth(Secret):
    kind: Literal["basic"]
    user: str


class OAuth(Secret):
    kind: Literal["oauth"]
    client_id: str
    token_url: Url
    scope: str | None = None


class SmartAuth(Secret):
    """The secret is an RSA or P-384 private key in PEM."""

    kind: Literal["smart"]
    client_id: str
    key_id: str
    token_url: Url | None = None
    jwks_url: Url | None = None
    scope: str | None = None


Auth = Annotated[BearerAuth | BasicAuth | OAuth | SmartAuth, Field(discriminator="kind")]


class Tls(Section):
    ca_file: File | None = None
    certificate_file: File | None = None
    key_file: File | None = None


class Expression(Section):
    scale: str
    table: File | None = None
    report_code: Code | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.table is None) == (self.report_code is None):
            raise ValueError("give one of table and report_code")
        return self


class WriteBack(Section):
    resource: Literal["RiskAssessment", "DocumentReference"] = "RiskAssessment"
    release: Literal["operator", "automatic"] = "operator"


class Vocabulary(Section):
    """How this site's record is read."""

    patient_id_system: System | None = None
    timezone: ZoneInfo | None = None
    codes: dict[str, Annotated[tuple[Code, ...], BeforeValidator(_listed)]] = {}
    units: dict[str, dict[str, PositiveFloat]] = {}
    expression: Expression | None = None


class Ehr(Vocabulary):
    url: Url | None = None
    folder: Location | None = None
    patient_id_system: System
    issuers: dict[str, System] = {}
    headers: dict[str, str] = {}
    timeout: Duration = Field("30s", gt=timedelta(0))  # type: ignore[assignment]
    requests_per_second: PositiveFloat = 50
    reread_limit: PositiveInt = 200
    harmless_outcomes: tuple[Annotated[str, Field(min_length=4)], ...] = ()
    auth: Auth | None = None
    tls: Tls = Tls()
    write_back: WriteBack = WriteBack()

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.url is None) == (self.folder is None):
            raise ValueError("give one of url and folder")
        for key, url in (("url", self.url), ("token_url", getattr(self.auth, "token_url", None))):
            if self.auth and url and not is_private_channel(url):
                raise ValueError(f"{key} must be https, since credentials are sent to it")
        return self


class Inference(Section):
    triton: Address | None = None


class Route(Section):
    name: Name
    model: str
    fall_back_on: tuple[str, ...] = ()
    outline_with: str | None = None
    match: dict[str, Annotated[tuple[str, ...], BeforeValidator(_listed), Field(min_length=1)]] = {}
    trigger_on: tuple[str, ...] = ()
    requires: tuple[Modality, ...] = ()
    wait_for: dict[Modality, Duration] | None = None
    closed: bool = False
    mode: Literal["shadow", "live"] = "shadow"
    send_to: tuple[str, ...] = ()
    recheck_every: Duration = Field("15m", gt=timedelta(0))  # type: ignore[assignment]
    watch_for: Duration = "180d"  # type: ignore[assignment]

    @property
    def models(self) -> tuple[str, ...]:
        return (self.model, *self.fall_back_on)

    @field_validator("match")
    @classmethod
    def _keywords(cls, match: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        from pydicom.datadict import dictionary_VR, tag_for_keyword

        for keyword in match:
            if not tag_for_keyword(keyword) or dictionary_VR(keyword) == "SQ":
                raise ValueError(f"{keyword} is not the keyword of a plain DICOM attribute")
        return match

    @model_validator(mode="after")
    def _can_start(self) -> Self:
        if not self.match and not self.trigger_on:
            raise ValueError("give match or trigger_on, or no case can start")
        _unique("send_to", self.send_to)
        return self


class Settings(Section):
    data_dir: Location = Path("data")
    database: Annotated[str, _shaped(r"postgres(ql)?://.+", "give a postgresql:// URL")] | None = (
        None
    )
    dicom: Dicom = Dicom()
    slide_folders: tuple[SlideFolder, ...] = ()
    http: Http = Http()
    ehr: Ehr
    inference: Inference = Inference()
    routes: tuple[Route, ...] = ()

    def peer(self, name: str) -> Peer | None:
        return next((peer for peer in self.dicom.peers if peer.name == name), None)

    def route(self, name: str) -> Route | None:
        return next((route for route in self.routes if route.name == name), None)

    @model_validator(mode="after")
    def _folders_apart(self) -> Self:
        senders = [sender.name for sender in self.dicom.peers]
        _unique("slide_folders: name", senders + [folder.name for folder in self.slide_folders])
        for one, other in permutations(self.slide_folders, 2):
            if one.path.is_relative_to(other.path):
                raise ValueError(f"slide_folders: {one.name} is inside {other.name}")
        return self

    @model_validator(mode="after")
    def _routes_resolve(self) -> Self:
        _unique("routes: name", (route.name for route in self.routes))
        for index, route in enumerate(self.routes):
            for name in route.send_to:
                if name == EHR and not self.ehr.url:
                    raise ValueError(f"routes[{index}].send_to: writing to the EHR needs ehr.url")
                if name != EHR and not self.peer(name):
                    raise ValueError(f"routes[{index}].send_to: no peer is named {name!r}")
        return self


def load(path: Path) -> Settings:
    try:
        content = tomllib.loads(path.read_text("utf-8-sig"))
        return Settings.model_validate(content, context=path.resolve().parent)
    except ValidationError as error:
        raise UsageError(f"{path}: {describe(error)}") from None
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path}: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path}: {error}") from None
