"""A study's whole-slide images: which there are, and their pixels."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from gateway.dicom.frames import Frames
from gateway.dicom.layers import Layer
from gateway.dicom.pyramids import Parts, Stack, layer, stacks
from gateway.dicom.studies import Study
from gateway.dicom.tiffs import open_tiff
from inference.errors import NotScored, Waiting
from inference.geometry import Array
from inference.slides.levels import WHITE, Level, Pyramid, SlideImage, whole_scale
from inference.values import Slide

GONE = "a slide's images are no longer in its study"


def slides_of(study: Study) -> tuple[list[Slide], list[str]]:
    """The slides, and a note on each that cannot be used. No file is opened.

    Where a series holds several, each one's `series_uid` is the series' with a suffix.
    """
    found, notes = stacks(study)
    return [stack.slide for stack in found], notes


@contextmanager
def open_slide(study: Study, slide: Slide) -> Iterator[SlideImage]:
    """Raises `Waiting` if its instances are gone, and `NotScored` if they cannot be read."""
    stack = next((s for s in stacks(study)[0] if s.slide.digest == slide.digest), None)
    if stack is None:
        raise Waiting(GONE)
    with ExitStack() as files:
        try:
            levels = _levels(stack, files)
        except FileNotFoundError:
            raise Waiting(GONE) from None
        except (ValueError, AttributeError, TypeError) as error:
            raise NotScored(f"slide {slide.series_uid} cannot be read: {error}") from None
        yield Pyramid(slide.microns, levels)


def _levels(stack: Stack, files: ExitStack) -> list[Level]:
    finest = stack.levels[0][0]
    if linked := layer(finest).linked:
        return files.enter_context(open_tiff(finest.path, linked.ndpi)).levels
    return [_level(parts, stack.slide.microns, files) for parts in stack.levels]


def _level(parts: Parts, microns: float, files: ExitStack) -> Level:
    own = layer(parts[0])
    mosaic = _Mosaic(own, [Frames(files.enter_context(part.path.open("rb"))) for part in parts])
    height, width = mosaic.shape
    frame = mosaic.sparse if own.sparse else mosaic.full
    return Level(own.width, own.height, whole_scale(own.microns / microns), width, height, frame)


class _Mosaic:
    """The frames of a level's middle focal plane, by row and column."""

    def __init__(self, own: Layer, parts: list[Frames]) -> None:
        self._parts, self.shape = parts, parts[0].shape
        self._starts = np.cumsum([0, *map(len, parts)]).tolist()
        self._across, down = -(-own.width // self.shape[1]), -(-own.height // self.shape[0])
        self._plane_start = own.planes // 2 * self._across * down
        self._placed = self._place() if own.sparse else {}

    def full(self, row: int, column: int) -> Array:
        """PS3.3 C.7.6.17.3: along each row, then down, then through the focal planes."""
        return self._decoded(self._plane_start + row * self._across + column)

    def sparse(self, row: int, column: int) -> Array | None:
        """A listed frame may lie anywhere, so several may share one place of the grid."""
        height, width = self.shape
        pieces = self._placed.get((row, column))
        if not pieces:
            return None
        if pieces[-1][1:] == (0, 0):
            return self._decoded(pieces[-1][0])
        frame = np.full((height, width, 3), WHITE, np.uint8)
        for index, top, left in pieces:
            target = frame[max(top, 0) : height + top, max(left, 0) : width + left]
            target[:] = self._decoded(index)[
                max(-top, 0) : height - top, max(-left, 0) : width - left
            ]
        return frame

    def _decoded(self, index: int) -> Array:
        part = bisect_right(self._starts, index) - 1
        return self._parts[part].decoded(index - self._starts[part])

    def _place(self) -> dict[tuple[int, int], list[tuple[int, int, int]]]:
        places = [place for part in self._parts for place in part.places]
        if len(places) != self._starts[-1]:
            raise ValueError("it is not TILED_FULL, and does not say where each frame lies")
        # A scanner that follows the tissue's focus gives each place a depth of its own.
        planes: dict[tuple[int, int], list[tuple[float, int]]] = {}
        for index, (top, left, depth) in enumerate(places):
            planes.setdefault((top, left), []).append((depth, index))
        height, width = self.shape
        placed: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
        for (top, left), stacked in planes.items():
            _, index = sorted(stacked)[len(stacked) // 2]
            for row in {top // height, (top + height - 1) // height}:
                for column in {left // width, (left + width - 1) // width}:
                    piece = (index, top - row * height, left - column * width)
                    placed.setdefault((row, column), []).append(piece)
        return placed
