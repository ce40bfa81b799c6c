import atexit
import os
import random
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from inference.errors import ModelError
from inference.training import loop
from inference.training.balancing import Balance

SETTINGS = loop.Settings(epochs=6, batch_size=8, learning_rate=0.02)
AVERAGED = replace(SETTINGS, final_learning_rate=0.001, ema=0.99, untrained_counts=True)


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


class Line:
    """Points on a plane, which draw their noise from each of the global generators."""

    def __init__(self, size, seed, noise=0.0, slope=1.0):
        self.points = torch.randn(size, 3, generator=torch.Generator().manual_seed(seed))
        self.noise, self.slope = noise, slope

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        noise = self.noise * (random.random() + np.random.random() + torch.rand(()))
        return {"x": self.points[index] + noise, "y": self.slope * self.points[index].sum()}


def build(dropout=0.1):
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(dropout), nn.Linear(8, 1))


class Interrupted(Exception):
    pass


class Loss:
    def __init__(self, stop_after=None, weight=1.0):
        self.steps, self.stop_after, self.weight, self.seen = 0, stop_after, weight, []

    def __call__(self, network, batch):
        if network.training:
            if self.steps == self.stop_after:
                raise Interrupted
            self.steps += 1
            self.seen += batch["y"].tolist()
        return self.weight * functional.mse_loss(network(batch["x"])[:, 0], batch["y"])


def run(**changes):
    arguments = {
        "build": build,
        "loss": Loss(),
        "training": Line(37, 0, noise=0.05),
        "validation": Line(7, 1),
        "settings": SETTINGS,
    }
    return loop.train(**{**arguments, **changes})


def weights(trained):
    return torch.cat([tensor.flatten() for tensor in trained.network.state_dict().values()])


def test_it_learns_and_the_seed_decides_the_weights():
    first, again, other = run(), run(), run(settings=replace(SETTINGS, seed=1))

    assert min(first.validation_losses) < 0.3 * first.validation_losses[0]
    assert not first.network.training
    assert torch.equal(weights(first), weights(again))
    assert not torch.equal(weights(first), weights(other))


def test_the_callers_random_generators_are_left_alone():
    def draws(between):
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        between()
        return random.random(), np.random.random(), torch.rand(()).item()

    assert draws(run) == draws(lambda: None)


def test_it_stops_early_and_restores_the_best_weights():
    opposite = Line(7, 1, slope=-1)

    trained = run(validation=opposite, settings=replace(SETTINGS, epochs=50, patience=3))

    losses = trained.validation_losses
    assert len(losses) == np.argmin(losses) + 1 + 3 < 50
    loss = Loss()(trained.network, {"x": opposite.points, "y": -opposite.points.sum(1)})
    assert loss.item() == pytest.approx(min(losses))


class Slide:
    """A loss of slope 1 in a single weight, which Adam therefore lowers by the learning rate."""

    def __init__(self):
        self.path = []

    def __call__(self, network, _):
        if network.training:
            self.path.append(network.weight.item())
        return network.weight.sum()

    def run(self, steps_per_epoch, **settings):
        settings = loop.Settings(batch_size=1, learning_rate=0.1, weight_decay=0, **settings)
        return loop.train(lambda: nn.Linear(1, 1), self, [0] * steps_per_epoch, [0], settings)


def test_the_learning_rate_follows_torchs_cosine_annealing():
    optimiser, slide, expected = torch.optim.SGD([torch.zeros(1)], 0.1), Slide(), []
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 5, eta_min=0.01)
    for _ in range(5):
        expected += schedule.get_last_lr()
        optimiser.step(), schedule.step()

    trained = slide.run(1, epochs=5, final_learning_rate=0.01)

    steps = -np.diff([*slide.path, trained.network.weight.item()])
    assert steps == pytest.approx(expected, rel=1e-4)


def test_the_moving_average_is_validated_and_returned_but_not_trained_on():
    slide = Slide()

    trained = slide.run(10, epochs=3, ema=0.6)

    path = slide.path[0] - 0.1 * np.arange(31)
    averages = [path[0]]
    for step in range(1, 31):
        decay = min(0.6, (1 + step) / (10 + step))
        averages.append(decay * averages[-1] + (1 - decay) * path[step])
    assert slide.path == pytest.approx(path[:30], abs=1e-4)
    assert trained.validation_losses == pytest.approx(averages[10::10], abs=1e-4)
    assert trained.network.weight.item() == pytest.approx(averages[-1], abs=1e-4)


def test_the_untrained_network_is_returned_if_it_counts_and_no_epoch_beats_it(tmp_path):
    def plane():
        network = nn.Linear(3, 1)
        nn.init.zeros_(network.weight), nn.init.zeros_(network.bias)
        return network

    settings = replace(SETTINGS, patience=3, untrained_counts=True)
    worse = {"build": plane, "validation": Line(7, 1, slope=-1), "work": tmp_path}
    with pytest.raises(Interrupted):
        run(**worse, settings=settings, loss=Loss(stop_after=7))

    kept = run(**worse, settings=settings)

    assert len(kept.validation_losses) == 3
    assert not weights(kept).any()
    assert weights(run(**worse)).any()
    assert weights(run(build=plane, settings=settings)).any()


def test_each_epoch_is_announced_with_the_share_done_even_after_resuming(tmp_path):
    calls = []
    hooked = {"work": tmp_path, "before_epoch": lambda *call: calls.append(call)}
    with pytest.raises(Interrupted):
        run(**hooked, loss=Loss(stop_after=12))

    trained = run(**hooked)

    assert [share for _, share in calls] == [epoch / 6 for epoch in (1, 2, 3, 3, 4, 5, 6)]
    assert calls[-1][0] is trained.network


@pytest.mark.parametrize("settings", [SETTINGS, AVERAGED])
def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, settings):
    with pytest.raises(Interrupted):
        run(loss=Loss(stop_after=12), work=tmp_path, settings=settings)
    rest, none = Loss(), Loss()

    resumed, repeated = (run(loss=loss, work=tmp_path, settings=settings) for loss in (rest, none))

    assert (rest.steps, none.steps) == (4 * 5, 0)
    whole = run(settings=settings)
    assert resumed.validation_losses == whole.validation_losses
    assert torch.equal(weights(resumed), weights(whole))
    assert torch.equal(weights(repeated), weights(whole))


def test_a_failed_write_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    def fill_the_disk(_, file):
        file.write(b"half")
        raise OSError("no space left")

    with pytest.raises(Interrupted):
        run(loss=Loss(stop_after=12), work=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr(torch, "save", fill_the_disk)
        run(work=tmp_path)
    rest = Loss()

    run(loss=rest, work=tmp_path)

    assert rest.steps == 4 * 5
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"training": Line(37, 2, noise=0.05)},
        {"validation": Line(7, 2)},
        {"settings": replace(SETTINGS, learning_rate=0.01)},
        {"settings": replace(SETTINGS, variant="other")},
        {"build": lambda: build(dropout=0.3)},
        {"loss": Loss(weight=2.0)},
    ],
)
def test_a_checkpoint_of_another_run_is_not_resumed(tmp_path, change):
    run(work=tmp_path)
    loss = change.get("loss", Loss())

    run(**{**change, "loss": loss}, work=tmp_path)

    assert loss.steps == 6 * 5


@pytest.mark.parametrize("damage", ["cut short", "not only weights"])
def test_a_damaged_checkpoint_is_named(tmp_path, damage):
    run(work=tmp_path)
    (path,) = tmp_path.iterdir()
    if damage == "cut short":
        path.write_bytes(path.read_bytes()[:5000])
    else:
        torch.save({**torch.load(path), "settings": SETTINGS}, path)

    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        run(work=tmp_path)


def test_no_examples_and_a_loss_that_is_not_a_number_are_refused():
    with pytest.raises(ValueError, match="at least one example"):
        run(validation=[])
    with pytest.raises(ModelError, match="nan after epoch 1"):
        run(loss=Loss(weight=float("nan")))


def test_the_progress_bar_is_shown_only_when_asked_for(capfd):
    run()
    assert capfd.readouterr() == ("", "")

    run(progress=True)
    out, err = capfd.readouterr()
    assert out == ""
    assert "100%" in err


def test_a_process_that_no_launcher_started_is_the_main_one(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")

    assert loop.is_main()
    assert not loop.is_distributed()


def with_a_spare_branch():
    network = nn.Linear(3, 1)
    network.spare = nn.Linear(2, 2)
    return network


def with_balanced_tasks():
    network = nn.Linear(3, 2)
    network.balance = Balance("gradnorm", {"gentle": 1, "steep": 1})
    return network


def two_tasks(network, batch):
    shared = network(batch["x"])
    gentle, steep = ((shared - batch["y"][:, None]) ** 2).mean(0)
    return network.balance({"gentle": gentle, "steep": 10 * steep}, shared)


def launched(folder):
    """What each process of the distributed test runs."""
    work, first, rest = folder / f"work-{os.environ['RANK']}", Loss(), Loss()
    whole = run(loss=first, settings=AVERAGED)
    with pytest.raises(Interrupted):
        run(loss=Loss(stop_after=7), work=work, settings=AVERAGED)
    resumed = run(loss=rest, work=work, settings=AVERAGED)
    uneven = run(
        build=with_a_spare_branch,
        training=Line(5, 0),
        settings=replace(SETTINGS, batch_size=1),
    )
    balanced = run(build=with_balanced_tasks, loss=two_tasks, settings=AVERAGED)
    report = {
        "roles": (loop.is_distributed(), loop.is_main()),
        "weights": [weights(trained) for trained in (whole, resumed, uneven, balanced)],
        "losses": whole.validation_losses,
        "first_epoch": first.seen[: len(first.seen) // SETTINGS.epochs],
        "resumed_steps": rest.steps,
    }
    torch.save(report, folder / f"{os.environ['RANK']}.pt")


def test_two_processes_share_the_data_and_end_each_call_with_the_same_weights(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # A launcher's store listens on every interface; given this socket, it is on loopback only.
        port = listener.getsockname()[1]
        store = torch.distributed.TCPStore(
            "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
        )
    environment = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, tmp_path],
            cwd=Path(__file__).parents[2],
            env={**environment, "RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    main, other = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    assert (main["roles"], other["roles"]) == ((True, True), (True, False))
    assert all(map(torch.equal, main["weights"], other["weights"]))
    assert torch.equal(*main["weights"][:2])
    assert main["resumed_steps"] == other["resumed_steps"] == 4 * 3
    assert main["losses"] == other["losses"]
    assert min(main["losses"]) < 0.5 * main["losses"][0]
    everyone = Line(37, 0).points.sum(1).tolist()
    assert sorted(main["first_epoch"] + other["first_epoch"]) == pytest.approx(sorted(everyone))
    assert not (tmp_path / "work-1").exists()


def fail_if_gloo_still_runs():
    if any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm")):
        os._exit(3)


if __name__ == "__main__":
    # Registered first, it runs after the loop's own clean-up.
    atexit.register(fail_if_gloo_still_runs)
    launched(Path(sys.argv[1]))
