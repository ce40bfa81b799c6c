"""Runs the image encoders. What they give is cached by content, preparation and weights."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from inference.errors import NotScored
from inference.fusion.admitting import Admitted
from inference.fusion.spec import TILES, SlideBranch, VolumeBranch
from inference.geometry import Array, Point, Volume
from inference.runtimes import Tensors
from inference.slides.tiling import Tiles, TileSpec
from inference.values import Evidence, Scan, Slide
from inference.volumes import VolumeSpec

# Gives what is stored under a key, after making it if need be.
Cache = Callable[[str, Callable[[], Tensors]], Tensors]
TILES_AT_ONCE = 64


class Tiled(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def cell_pixels(self) -> float: ...
    def batches(self, size: int) -> Iterator[Tiles]: ...


class Pixels(Protocol):
    """A patient's pixels. `content` changes whenever they do, and decodes none."""

    def content(self, of: Scan | Slide) -> str: ...
    def region(self, spec: VolumeSpec, scan: Scan, centre: Point) -> Volume: ...
    def tiled(self, spec: TileSpec, slide: Slide) -> AbstractContextManager[Tiled]: ...


class Images(Pixels, Protocol):
    """With the voxels of the named slices of the evidence's scan, which a cohort does not keep."""

    def read_slices(self, names: Sequence[str]) -> Array: ...


class Unusable(NotScored):
    """One image cannot be prepared. The patient's other evidence may still do."""

    def __init__(self, image: Scan | Slide, why: NotScored) -> None:
        super().__init__(str(why))
        self.image = image


def without(evidence: Evidence, fault: Unusable) -> Evidence:
    image = fault.image
    named = "slide" if isinstance(image, Slide) else f"{image.modality} series"
    return evidence.model_copy(
        update={
            "scan": evidence.scan if isinstance(image, Slide) else None,
            "slides": tuple(slide for slide in evidence.slides if slide != image),
            "notes": (*evidence.notes, f"The {named} {image.series_uid} was not used: {fault}"),
        }
    )


@dataclass(frozen=True)
class Networks:
    """A fused model's networks, by role. `stamps` changes with each one's weights."""

    call: Callable[[str, Tensors], Tensors]
    stamps: Callable[[str], str] = str
    cache: Cache = lambda _, make: make()

    def cached(self, role: str, made_from: object, make: Callable[[], Tensors]) -> Tensors:
        key = hashlib.sha256(repr((self.stamps(role), made_from)).encode()).hexdigest()
        return self.cache(key, make)


def encode_volume(
    networks: Networks, role: str, branch: VolumeBranch, patient: Admitted, images: Pixels
) -> Tensors:
    """The embedding, the `map` whose mean it is, any `tumour` probabilities, and the `affine`."""
    scan, centre = patient.evidence.scan, patient.centre
    assert scan and centre

    def make() -> Tensors:
        try:
            region = images.region(branch.volume, scan, centre)
        except NotScored as why:
            raise Unusable(scan, why) from None
        outputs = networks.call(role, {"volume": region.voxels[None, None]})
        return {name: values[0] for name, values in outputs.items()} | {"affine": region.affine}

    return networks.cached(role, (images.content(scan), scan, centre, branch.volume), make)


def encode_slides(
    networks: Networks, role: str, branch: SlideBranch, patient: Admitted, images: Pixels
) -> Tensors:
    """All the patient's slides are one bag. Gives the embedding, and each one's attention grid."""
    made_from = [(images.content(slide), branch.tiles) for slide in patient.slides]

    def features(slide: Slide) -> Tensors:
        found: list[tuple[Array, Array]] = []
        try:
            with images.tiled(branch.tiles, slide) as tiled:
                for tiles in tiled.batches(TILES_AT_ONCE):
                    found.append(
                        (networks.call(TILES, {"tiles": tiles.pixels})["features"], tiles.cells)
                    )
        except NotScored as why:
            raise Unusable(slide, why) from None
        rows, cells = map(np.concatenate, zip(*found, strict=True))
        sizes = {"shape": np.array(tiled.shape), "cell_pixels": np.array(tiled.cell_pixels)}
        return {"features": rows, "cells": cells, **sizes}

    def make() -> Tensors:
        each = [
            networks.cached(TILES, key, partial(features, slide))
            for slide, key in zip(patient.slides, made_from, strict=True)
        ]
        pooled = networks.call(role, {"bag": np.concatenate([s["features"] for s in each])[None]})
        shares = np.split(pooled["attention"][0], np.cumsum([len(s["cells"]) for s in each])[:-1])
        outputs = {"encoding": pooled["encoding"][0]}
        for number, (slide, share) in enumerate(zip(each, shares, strict=True)):
            grid = np.zeros(slide["shape"], np.float32)
            grid[tuple(slide["cells"].T)] = share
            outputs |= {f"attention{number}": grid, f"cell_pixels{number}": slide["cell_pixels"]}
        return outputs

    return networks.cached(role, (networks.stamps(TILES), made_from), make)
