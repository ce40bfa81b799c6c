"""Peers that results are sent to: dcmtk's, and one whose answers a test decides."""

import socket
from contextlib import suppress
from pathlib import Path

from pydicom import dcmread

from gateway.settings import Peer
from tests.servers.process import Server, free_port, require
from tests.ward import PACS

# pynetdicom installs a program of the same name.
STORESCP = "/usr/bin/storescp"


def peer_at(port, **changes):
    return Peer(**PACS | {"port": port} | changes)


class StoreScp(Server):
    """dcmtk's. With a `tls` section, it demands a client certificate."""

    def __init__(self, folder, *options, tls=None):
        self.folder, self.port, self._options = folder, free_port(), [*options]
        if tls:
            self._options += ["+tls", tls["key_file"], tls["certificate_file"], "-pw"]
            self._options += ["+cf", tls["ca_file"]]

    def start(self):
        require(Path(STORESCP).exists(), "storescp was not found: install Debian's dcmtk")
        self.folder.mkdir(parents=True, exist_ok=True)
        command = [STORESCP, "-v", *self._options, "-od", self.folder, str(self.port)]
        self._launch(command, ready=self._listens)

    def held(self):
        return [dcmread(path) for path in sorted(self.folder.iterdir())]

    def _listens(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False
