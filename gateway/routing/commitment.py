"""Storage commitment for what was sent."""

from pydicom import Dataset

from gateway.settings import Peer
from gateway.site import Site


def reported(site: Site, peer: Peer, information: Dataset) -> int:
    """Takes an N-EVENT-REPORT's Event Information, and returns the status to answer with."""
    return 0x0110
