"""Where a command finds models and puts new ones: a site's, a folder's, or only the shipped
ones."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.cli.common import open_site
from gateway.errors import UsageError
from inference.manifest import Declaration, Manifest
from inference.packaging import Weights, write_model
from inference.repository import SHIPPED, Model, Repository
from inference.runtimes import Embedded, Runtime

if TYPE_CHECKING:
    from gateway.routing.outlining import Outliner
    from gateway.site import Site


@dataclass
class Shelf:
    config: Path | None = None
    folder: Path | None = None

    @cached_property
    def site(self) -> "Site | None":
        return open_site(self.config) if self.config else None

    @cached_property
    def repository(self) -> Repository:
        """A folder's model hides a shipped one of its name and version."""
        if self.site:
            return self.site.repository
        return (
            Repository(SHIPPED).beneath(Repository(self.folder))
            if self.folder
            else Repository(SHIPPED)
        )

    @cached_property
    def runtime(self) -> Runtime:
        return self.site.runtime if self.site else Embedded()

    def model(self, name: str) -> Model:
        """`name` or `name:version`. With no version, the live one, or else the highest."""
        name, _, version = name.partition(":")
        if version and not version.isdecimal():
            raise UsageError(f"{version!r} is not a version number")
        if version or not self.site:
            return self.repository.get(name, int(version) if version else None)
        return self.site.model(name)

    def outliner(self, name: str | None, ahead_of: Declaration) -> "Outliner | None":
        if name is None:
            return None
        from gateway.routing.outlining import Outliner

        outliner = Outliner(self.model(name), self.runtime)
        outliner.check(ahead_of)
        return outliner

    @property
    def root(self) -> Path:
        if root := self.site.models_dir if self.site else self.folder:
            return root
        raise UsageError("say where the model goes, with --config or --out")

    def next_version(self, name: str) -> int:
        # A later release may ship the version that the site would take now.
        if self.site and Repository(SHIPPED).versions(name):
            raise UsageError(f"{name} is a shipped model's name; give this one another")
        return max(Repository(self.root).versions(name), default=0) + 1

    def put(self, manifest: Manifest, weights: Weights) -> Model:
        return write_model(self.root, manifest, weights)
