"""TLS and credentials on the connections that OncoGate opens."""

import base64
import ssl
import warnings

import pytest
from pydantic import ValidationError

from gateway.connecting import Unreachable
from gateway.dicom import sending, web_client
from gateway.errors import Outage, UsageError
from gateway.settings import Dicom, Peer
from tests.peers import StoreScp, peer_at
from tests.pki import Authority
from tests.servers import Orthanc
from tests.servers.process import free_port
from tests.servers.scripted import Scripted
from tests.ward import PACS, kidney_study

IMAGE = kidney_study()[0]
WEB = {"url": "https://127.0.0.1/dicom-web"}


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("hospital"))


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("stranger"))


@pytest.fixture(scope="module", params=["dcmtk", "Orthanc"])
def archive(request, authority, tmp_path_factory):
    """Its settings, and a function that gives what it holds. It is certified as pacs.test."""
    folder, tls = tmp_path_factory.mktemp("archive"), authority.issue("pacs.test")
    named = {"certificate_name": "pacs.test", "tls": authority.issue("oncogate.test")}
    if request.param == "dcmtk":
        with StoreScp(folder, tls=tls) as server:
            yield PACS | named | {"port": server.port}, server.held
        return
    secured = {
        "DicomTlsEnabled": True,
        "DicomTlsCertificate": str(tls["certificate_file"]),
        "DicomTlsPrivateKey": str(tls["key_file"]),
        "DicomTlsTrustedCertificates": str(tls["ca_file"]),
    }
    with Orthanc(folder, free_port(), forwards=False, **secured) as server:
        address = {"ae_title": server.ae_title, "port": server.dicom_port}
        yield PACS | named | address, lambda: server.instances("CT")


def web_peer(url, **dicomweb):
    return Peer(name="cloud", dicomweb={"url": url, **dicomweb})


def get(peer, path="studies", **options):
    with web_client.connected(peer) as client:
        return web_client.check(peer, client.get(path, **options))


def test_an_instance_arrives_over_mutual_tls(archive):
    settings, held = archive
    sending.echo("ONCOGATE", Peer(**settings))
    sending.send("ONCOGATE", Peer(**settings), [IMAGE])
    assert [dataset.PixelData for dataset in held()] == [IMAGE.PixelData]


def test_each_fault_of_tls_is_named(archive, authority, stranger):
    settings, _ = archive
    ours, trusting = settings["tls"], {"ca_file": authority.ca_file}
    for change, cause in (
        ({"certificate_name": None}, "for another name.*set certificate_name"),
        ({"tls": ours | {"ca_file": stranger.ca_file}}, "its certificate is not trusted"),
        ({"tls": authority.issue(days=-1)}, "our certificate (has )?expired"),
        ({"tls": stranger.issue() | trusting}, "does not accept our certificate"),
        ({"tls": trusting}, "wants a client certificate"),
        ({"tls": None, "certificate_name": None}, "if it wants TLS, set tls"),
    ):
        with pytest.raises(Unreachable, match=cause):
            sending.echo("ONCOGATE", Peer(**settings | change))


def test_nothing_is_sent_to_a_peer_whose_certificate_has_expired(authority, tmp_path):
    with StoreScp(tmp_path, tls=authority.issue(days=-1)) as server:
        with pytest.raises(Unreachable, match="its certificate has expired"):
            sending.send("ONCOGATE", peer_at(server.port, tls=authority.issue()), [IMAGE])
        assert server.held() == []


def test_there_is_no_falling_back_to_plain_text_or_an_old_tls(authority, tmp_path, monkeypatch):
    monkeypatch.setattr("gateway.dicom.associations.CONNECT_TIMEOUT_S", 1)
    with StoreScp(tmp_path) as server:
        with pytest.raises(Unreachable, match=r"speaks? TLS"):
            sending.send("ONCOGATE", peer_at(server.port, tls=authority.issue()), [IMAGE])
        assert server.held() == []
    old = authority.server_context()
    with warnings.catch_warnings(action="ignore"):
        old.minimum_version = old.maximum_version = ssl.TLSVersion.TLSv1_1
    old.set_ciphers("DEFAULT:@SECLEVEL=0")
    with Scripted(lambda _: [], old) as server, pytest.raises(Unreachable, match=r"TLS 1\.2"):
        get(web_peer(server.url, tls=authority.issue()))


def test_a_key_that_is_not_the_certificates_is_named(authority, stranger):
    peer = peer_at(free_port(), tls=authority.issue() | {"key_file": stranger.key_file})
    with pytest.raises(UsageError, match=r"the tls of pacs: .*own key"):
        sending.echo("ONCOGATE", peer)


def test_dicomweb_over_mutual_tls(authority):
    with Scripted(lambda _: [], authority.server_context()) as server:
        assert get(web_peer(server.url, tls=authority.issue())).json() == []
        with pytest.raises(Outage, match=r"our certificate (has )?expired"):
            get(web_peer(server.url, tls=authority.issue(days=-1)))
    for certified, cause in ({"days": -1}, "has expired"), ({"name": "a.test"}, "is for another"):
        with Scripted(lambda _: [], authority.server_context(**certified)) as server:
            with pytest.raises(Unreachable, match=f"its certificate {cause}"):
                get(web_peer(server.url, tls=authority.issue()))
            assert server.requests == []


def test_credentials_follow_neither_a_redirect_nor_a_link(monkeypatch):
    monkeypatch.setenv("WEB_SECRET", "s3cret")
    auth = {"kind": "basic", "user": "og", "secret_env": "WEB_SECRET"}
    with (
        Scripted(lambda _: []) as other,
        Scripted(lambda _: (307, b"", {"Location": other.url})) as server,
    ):
        peer = web_peer(f"{server.url}dicom-web", auth=auth)
        with pytest.raises(Unreachable, match="HTTP 307: redirects are not followed"):
            get(peer)
        for path, options in (other.url, {}), ("studies", {"follow_redirects": True}):
            with pytest.raises(Outage, match=r"not dicomweb\.url"):
                get(peer, path, **options)
    assert other.requests == [] and server.requests[0].path == "/dicom-web/studies"
    assert base64.b64decode(server.requests[0].headers["Authorization"][6:]) == b"og:s3cret"


def test_one_token_serves_many_connections_until_it_is_refused(monkeypatch):
    monkeypatch.setenv("WEB_SECRET", "s3cret")
    tokens, good = iter(("first", "second")), {"Bearer first"}

    def guarded(request):
        return [] if request.headers["Authorization"] in good else (401, b"", {})

    with (
        Scripted(lambda _: {"access_token": next(tokens), "expires_in": 3600}) as issuer,
        Scripted(guarded) as server,
    ):
        auth = {"kind": "oauth", "client_id": "og", "secret_env": "WEB_SECRET"}
        peer = web_peer(server.url, auth=auth | {"token_url": issuer.url})
        assert get(peer).is_success and get(peer).is_success and len(issuer.requests) == 1
        good = {"Bearer second"}
        assert get(peer).is_success and len(issuer.requests) == 2


def test_peers_that_have_only_dicomweb_need_no_address():
    one, _ = Dicom(peers=[{"name": name, "dicomweb": WEB} for name in "ab"]).peers
    assert (one.send_with, one.query_with, one.retrieve_with) == ("stow", "qido", "wado")
    assert not one.has_address and Peer(**PACS, dicomweb=WEB).send_with == "c-store"


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({}, "give ae_title and host and port"),
        ({"dicomweb": WEB, "ae_title": "A", "port": 104}, "give host;"),
        ({"dicomweb": WEB, "retrieve_with": "c-get"}, "c-get needs ae_title"),
        ({"dicomweb": WEB, "commitment": True}, "commitment needs ae_title"),
        (PACS | {"send_with": "stow"}, "stow needs dicomweb.url"),
        (
            {
                "dicomweb": WEB
                | {
                    "auth": {
                        "kind": "oauth",
                        "client_id": "og",
                        "secret_env": "X",
                        "token_url": "http://login.test/token",
                    }
                }
            },
            "token_url must be https",
        ),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, fault):
    with pytest.raises(ValidationError, match=fault):
        Peer(**{"name": "cloud"} | settings)
