"""Makes a model of a finished network and the manifest that a person wrote for it."""

from pathlib import Path
from typing import Any

from inference.errors import ModelError
from inference.manifest import Manifest
from inference.packaging import complete
from inference.repository import read_yaml
from inference.steps import Segment, Window
from inference.windows import WindowSpec

_NEEDED = ("name", "steps", "training", "performance")


def declared(path: Path) -> dict[str, Any]:
    content = read_yaml(path, dict)
    if lacking := [key for key in _NEEDED if key not in content]:
        raise ModelError(f"{path}: {lacking[0]}: it is needed")
    if not isinstance(content["steps"], list) or not all(
        isinstance(s, dict) and "kind" in s for s in content["steps"]
    ):
        raise ModelError(f"{path}: steps: each needs a kind")
    return content


def manifest_for(
    path: Path, weights: bytes, version: int, window: WindowSpec | None = None
) -> Manifest:
    """`window` is how a bundle says that it is fed. The manifest then need not say it."""
    content = declared(path)
    if window:
        content["steps"] = [
            step | {"window": window} if step["kind"] == "window" else step
            for step in content["steps"]
        ]
    manifest = read_yaml(path, lambda _: complete(content, version, weights))
    (network,), step = manifest.networks.values(), manifest.segmenter
    if step:
        shape = step.patch.input_shape() if isinstance(step, Segment) else step.window.input_shape()
        if (network.inputs[0].shape, network.outputs[0].shape[1:]) != (shape, shape[1:]):
            raise ModelError(
                f"{path}: the step feeds {list(shape)}, but the network takes "
                f"{list(network.inputs[0].shape)} and gives {list(network.outputs[0].shape)}"
            )
    if isinstance(step, Window) and max(step.finds) > network.outputs[0].shape[0] - (
        step.window.activation == "softmax"
    ):
        raise ModelError(f"{path}: finds: the network has no label {max(step.finds)}")
    return manifest
