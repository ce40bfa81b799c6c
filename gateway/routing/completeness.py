"""Whether a study has arrived whole."""

from collections.abc import Collection

from gateway.settings import Peer
from gateway.site import Site


def sender_finished(site: Site, peer: Peer, study_uids: Collection[str]) -> None:
    """An association was released, or a STOW-RS request ended, after storing into these studies.

    It runs on the sender's thread, so it asks no other system.
    """
