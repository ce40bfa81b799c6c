"""The training loop: seeded, stopped early, resumable, on a CPU, one GPU or several.

Under `torchrun` or `accelerate launch`, every process makes the same calls to `train` in the same
order, and each call gives all of them the same weights.
"""

import atexit
import hashlib
import importlib
import io
import math
import os
import pickle
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar, cast

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress, TextColumn
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, default_collate

from inference.errors import ModelError
from inference.training.averaging import MovingAverage

Network = TypeVar("Network", bound=nn.Module)

# The others wait while the main process alone reads a cohort or exports a model.
_LONGEST_WAIT = timedelta(hours=6)


class Examples(Protocol):
    """A map-style dataset. To be repeatable, it augments with the global random generators."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class Settings:
    epochs: int
    # At most this many examples in each process at each step.
    batch_size: int
    learning_rate: float = 1e-3
    weight_decay: float = 1e-2
    # Epochs without a lower validation loss before training stops.
    patience: int = 10
    max_gradient_norm: float = 1.0
    seed: int = 0
    # Whatever shapes training but shows in neither the network, the data nor the validation loss,
    # such as a rate of modality dropout. Runs that differ in it do not share a checkpoint.
    variant: str = ""
    # If given, the learning rate falls towards it along half a cosine, over the epochs.
    final_learning_rate: float | None = None
    # The decay of a moving average of the weights, which is what is validated and returned.
    ema: float = 0
    # Whether the untrained network competes with the epochs for the lowest validation loss.
    untrained_counts: bool = False

    def __post_init__(self) -> None:
        if min(self.epochs, self.batch_size, self.patience) < 1:
            raise ValueError("epochs, batch_size and patience must each be at least 1")
        if not 0 <= self.ema < 1:
            raise ValueError("ema must be at least 0 and less than 1")

    def learning_rate_after(self, epochs: int) -> float:
        if self.final_learning_rate is None:
            return self.learning_rate
        left = (1 + math.cos(math.pi * epochs / self.epochs)) / 2
        return self.final_learning_rate + left * (self.learning_rate - self.final_learning_rate)


@dataclass(frozen=True)
class Trained(Generic[Network]):
    # With the weights of its best epoch, on the CPU, set to evaluate.
    network: Network
    validation_losses: tuple[float, ...]


def is_distributed() -> bool:
    return _processes() > 1


def is_main() -> bool:
    """Whether this is the one process that should print, and write results."""
    return _rank() == 0


def progress_bar(shown: bool = True) -> Progress:
    """On standard error. Each task has a `note`, which is shown after its bar."""
    columns = (*Progress.get_default_columns(), TextColumn("{task.fields[note]}"))
    shown = shown and is_main()
    return Progress(*columns, console=Console(stderr=True, quiet=not shown), disable=not shown)


def train(
    build: Callable[[], Network],
    loss: Callable[[Network, Any], Tensor],
    training: Examples,
    validation: Examples,
    settings: Settings,
    *,
    collate: Callable[[list[Any]], Any] = default_collate,
    work: Path | None = None,
    progress: bool = False,
    before_epoch: Callable[[Network, float], None] | None = None,
) -> Trained[Network]:
    """Builds a network under the seed, and minimises `loss(network, batch)`, a batch's mean.

    Each epoch is saved in `work`, under a digest of the data, the settings and the untrained
    network. Many runs can therefore share a folder, and repeating a finished one trains no more.
    `before_epoch` is given the share of the epochs that will be done once this one is.
    """
    if not len(training) or not len(validation):
        raise ValueError("training and validation each need at least one example")
    device = _join()
    with _own_randomness(device), progress_bar(progress) as bar:
        _seed(settings.seed)
        network = build()
        path = None
        if work is not None and is_main():
            path = work / f"{_digest(network, settings, collate, training, validation)}.pt"
        run = _Run(_Objective(network, loss), settings, collate, device)
        # A function has no digest, so the loss is known by its value before any training.
        untrained_loss = run.validate(validation)
        saved = _read(path)
        if saved and math.isclose(saved["untrained_loss"], untrained_loss, rel_tol=1e-6):
            run.restore(saved)
        elif settings.untrained_counts:
            run.keep_if_best(untrained_loss)
        task = bar.add_task("Training", total=settings.epochs, completed=len(run.losses), note="")
        while not run.finished():
            if before_epoch is not None:
                before_epoch(network, (len(run.losses) + 1) / settings.epochs)
            run.learn(training)
            run.record(run.validate(validation))
            if path is not None:
                _write(path, {**run.state(), "untrained_loss": untrained_loss})
            bar.update(task, advance=1, note=f"validation loss {run.losses[-1]:.4f}")
        bar.update(task, total=len(run.losses))
    network.cpu().load_state_dict(run.best)
    network.zero_grad()
    return Trained(network.eval(), tuple(run.losses))


class _Objective(nn.Module):
    """Puts the loss inside the module that is distributed, so it may call any of its methods."""

    def __init__(self, network: Network, loss: Callable[[Network, Any], Tensor]) -> None:
        super().__init__()
        self.network: nn.Module = network
        self.loss: Callable[[Any], Tensor] = lambda batch: loss(network, batch)

    def forward(self, batch: Any) -> Tensor:
        return self.loss(batch)


class _Run:
    def __init__(
        self,
        objective: _Objective,
        settings: Settings,
        collate: Callable[[list[Any]], Any],
        device: torch.device,
    ) -> None:
        self.objective, self.network = objective.to(device), objective.network
        self.settings, self.collate, self.device = settings, collate, device
        self.shared: nn.Module = objective
        if is_distributed():
            # A batch that lacks a modality leaves that branch without a gradient.
            self.shared = DistributedDataParallel(objective, find_unused_parameters=True)
        self.weights = list(self.network.parameters())
        self.optimiser = torch.optim.AdamW(
            self.weights, settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )
        self.average = MovingAverage(self.weights, settings.ema)
        self.mixed = device.type == "cuda"
        half = self.mixed and not torch.cuda.is_bf16_supported(including_emulation=False)
        self.precision = torch.float16 if half else torch.bfloat16
        self.scaler = torch.amp.GradScaler(device.type, enabled=half)
        self.losses: list[float] = []
        self.best: dict[str, Tensor] = {}
        self.best_loss, self.best_epoch = math.inf, 0

    def learn(self, examples: Examples) -> None:
        # Each epoch has seeds of its own, so a checkpoint need hold no generator's state.
        seed, epoch = self.settings.seed, len(self.losses) + 1
        _seed(seed, epoch, _rank())
        order = np.random.default_rng([seed, epoch]).permutation(len(examples))
        # Every process must take as many steps as the others, if need be by repeating an example.
        count = math.ceil(len(order) / (self.settings.batch_size * _processes())) * _processes()
        order = np.resize(order, max(len(order), count))
        for group in self.optimiser.param_groups:
            group["lr"] = self.settings.learning_rate_after(epoch - 1)
        self.shared.train()
        for _, batch in self._share(examples, order.tolist(), count):
            with torch.autocast(self.device.type, self.precision, enabled=self.mixed):
                loss = self.shared(batch)
            self.optimiser.zero_grad()
            torch.autograd.backward(self.scaler.scale(loss))
            self.scaler.unscale_(self.optimiser)
            nn.utils.clip_grad_norm_(self.weights, self.settings.max_gradient_norm, foreach=True)
            self.scaler.step(self.optimiser)
            self.scaler.update()
            self.average.update()
        if is_distributed():
            # Gradients are shared, but each process gathers batch statistics of its own.
            for buffer in self.network.buffers():
                distributed.broadcast(buffer, 0)

    def validate(self, examples: Examples) -> float:
        """In full precision, which is how the network is served."""
        _seed(self.settings.seed, 0, _rank())
        self.objective.eval()
        count = math.ceil(len(examples) / self.settings.batch_size)
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        with torch.no_grad(), self.average.applied():
            for size, batch in self._share(examples, list(range(len(examples))), count):
                total += size * self.objective(batch).double()
        if is_distributed():
            distributed.all_reduce(total)
        return total.item() / len(examples)

    def _share(self, examples: Examples, order: list[int], count: int) -> Iterator[tuple[int, Any]]:
        """This process's batches. They are even: a last small one upsets batch norm and Cox."""
        mine = [part.tolist() for part in np.array_split(order, count)[_rank() :: _processes()]]
        dataset = cast("Dataset[Any]", examples)
        loader = DataLoader(dataset, batch_sampler=mine, collate_fn=self.collate)
        for indices, batch in zip(mine, loader, strict=True):
            yield len(indices), _moved(batch, self.device)

    def record(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise ModelError(
                f"the validation loss is {loss} after epoch {len(self.losses) + 1}; "
                "look for missing values in the data, or lower the learning rate"
            )
        self.losses.append(loss)
        self.keep_if_best(loss)

    def keep_if_best(self, loss: float) -> None:
        if loss < self.best_loss:
            self.best_loss, self.best_epoch = loss, len(self.losses)
            with self.average.applied():
                weights = self.network.state_dict()
                self.best = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}

    def finished(self) -> bool:
        since_best = len(self.losses) - self.best_epoch
        return len(self.losses) >= self.settings.epochs or since_best >= self.settings.patience

    def state(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "scaler": self.scaler.state_dict(),
            "losses": self.losses,
            "average": self.average.state(),
            "best": (self.best, self.best_loss, self.best_epoch),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.optimiser.load_state_dict(state["optimiser"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.average.restore(state["average"])
        self.losses = state["losses"]
        self.best, self.best_loss, self.best_epoch = state["best"]


def _moved(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Mapping):
        return {name: _moved(part, device) for name, part in batch.items()}
    if isinstance(batch, list | tuple):
        # A named tuple is made from a sequence by `_make`.
        return getattr(batch, "_make", type(batch))([_moved(part, device) for part in batch])
    return batch.to(device) if hasattr(batch, "to") else batch


def _processes() -> int:
    # Schedulers set WORLD_SIZE for a whole job; a launcher also sets each process's LOCAL_RANK.
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def _rank() -> int:
    return int(os.environ["RANK"]) if is_distributed() else 0


def _join() -> torch.device:
    """This process's device. It joins the launcher's group once, and stays until it exits."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if is_distributed() and not distributed.is_initialized():
        # DDP would import this later, and its default arguments would then keep the group alive.
        # The group's threads would outlive the clean-up, and now and then abort the process.
        importlib.import_module("torch.distributed.nn")
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, timeout=_LONGEST_WAIT)
        atexit.register(distributed.destroy_process_group)
    return device


def _seed(*entropy: int) -> None:
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_available():
        torch.cuda.manual_seed(seed)


@contextmanager
def _own_randomness(device: torch.device) -> Iterator[None]:
    """Restores the caller's generators, so what follows is the same after a resumed run."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _digest(
    network: nn.Module, settings: Settings, collate: Callable[[list[Any]], Any], *parts: Examples
) -> str:
    digest = hashlib.sha256(repr((network, settings, _processes(), *map(len, parts))).encode())

    def add(value: Any) -> None:
        if isinstance(value, Tensor):
            digest.update(repr((value.dtype, value.shape)).encode())
            # As bytes, since numpy has no bfloat16.
            content = value.detach().cpu().flatten().contiguous().view(torch.uint8)
            digest.update(content.numpy().data)
        elif isinstance(value, Mapping | list | tuple):
            for part in value.items() if isinstance(value, Mapping) else value:
                add(part)
        elif is_dataclass(value):
            # A tensor pickles with its address, so a record that holds one is taken apart.
            add([getattr(value, field.name) for field in fields(value)])
        else:
            digest.update(pickle.dumps(value))

    add(network.state_dict())
    add([weights.requires_grad for weights in network.parameters()])
    for examples in parts:
        for index in range(len(examples)):
            add(collate([examples[index]]))
    return digest.hexdigest()[:32]


def _read(path: Path | None) -> dict[str, Any] | None:
    """The main process reads for all, so machines need share no folder."""
    found = [(str(path), path.read_bytes()) if path is not None and path.exists() else None]
    if is_distributed():
        distributed.broadcast_object_list(found)
    if found[0] is None:
        return None
    name, content = found[0]
    try:
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError, RuntimeError, ValueError) as error:
        raise ValueError(f"the checkpoint {name} is damaged; delete it to train afresh") from error


def _write(path: Path, state: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
