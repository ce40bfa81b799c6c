import pytest

from gateway.routing import setbacks
from tests.peers import Pacs
from tests.servers import Orthanc
from tests.servers.process import free_port
from tests.ward import Ward


@pytest.fixture
def ward(tmp_path, monkeypatch):
    """It really sends. Only `pass_time` ends a wait, however slow the machine is."""
    monkeypatch.setattr(setbacks, "SECOND", setbacks.HOUR)
    opened = Ward(tmp_path, dicom={"port": free_port(), "quiet_period": "0s"}, routes=[])
    yield opened
    opened.close()


@pytest.fixture
def pacs():
    with Pacs() as server:
        yield server


@pytest.fixture(scope="package")
def orthanc(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orthanc")
    with Orthanc(folder, free_port(), forwards=False, dicomweb=True) as server:
        yield server
