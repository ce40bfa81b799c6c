import math

import numpy as np
import pytest
import torch
from sksurv.linear_model.coxph import CoxPHOptimizer
from torch.nn import functional

from inference.training import losses
from inference.training.balancing import Balance


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def close(expected):
    return pytest.approx(float(expected), rel=1e-5, abs=1e-6)


def test_smoothing_is_the_papers_soft_target_over_the_known_labels():
    logits, labels = torch.randn(5, 3), torch.tensor([2, -1, 0, 1, -1])
    targets = 0.9 * torch.eye(3)[[2, 0, 1]] + 0.1 / 3

    expected = functional.cross_entropy(logits[[0, 2, 3]], targets)

    assert losses.smoothed(logits, labels, 0.1) == close(expected)


def test_the_focal_loss_in_both_forms():
    logits = torch.tensor([[0.8, 0.2], [0.7, 0.3], [0.5, 0.5]]).log()
    labels, weights = torch.tensor([0, 1, -1]), torch.tensor([1.0, 3.0])
    easy, hard = -(0.2**2) * math.log(0.8), -3 * 0.7**2 * math.log(0.3)

    assert losses.focal(logits, labels, weights, 2) == close((easy + hard) / 2)
    assert losses.focal(logits, labels, weights, 2, True) == close((0.8 * easy + 0.3 * hard) / 2)
    assert losses.focal(logits, labels, None, 0) == close(-math.log(0.8 * 0.3) / 2)


def test_only_the_published_focal_loss_pushes_a_wrong_answer_further_wrong():
    def slopes(published):
        logits = torch.tensor([[-3.0, 0.0], [200.0, 0.0]], requires_grad=True)
        losses.focal(logits, torch.tensor([0, 0]), None, 0.5, published).backward()
        return logits.grad[:, 0].tolist()

    (sound, certain), (published, _) = slopes(False), slopes(True)

    assert sound < 0 < published
    assert certain == close(0)


def test_cox_is_scikit_survivals_breslow_likelihood_summed_over_strata():
    risk, event = 3 * torch.randn(40), torch.rand(40) < 0.6
    time, strata = torch.randint(1, 6, (40,)).float(), torch.randint(2, (40,))
    expected = 0
    for rows in (strata == 0, strata == 1):
        columns = risk[rows, None].double().numpy(), event[rows].numpy(), time[rows].numpy()
        reference = CoxPHOptimizer(*columns, np.zeros(1), "breslow")
        expected += reference.nlog_likelihood(np.ones(1)) * rows.sum()

    assert losses.cox(risk, event, time, strata) == close(expected / event.sum())
    assert losses.cox(risk + 100, event, time, strata) == close(expected / event.sum())


# Two intervals of the first cause, two of the second, and no event.
MASS = torch.tensor([0.1, 0.2, 0.3, 0.15, 0.25])


@pytest.mark.parametrize(
    ("cause", "interval", "likelihood"),
    [(1, 0, 0.1), (1, 1, 0.2), (2, 0, 0.3), (-1, 1, 0.35), (0, 1, 0.6), (0, 2, 0.25)],
)
def test_deephits_likelihood(cause, interval, likelihood):
    # The second patient was lost at once, and says nothing.
    outcomes = torch.tensor([cause, 0]), torch.tensor([interval, 0])

    loss = losses.deephit(MASS.log().expand(2, -1) + 7, *outcomes, causes=2)

    assert loss == close(-math.log(likelihood))


def test_deephit_ranks_each_event_against_those_who_outlasted_it():
    mass = torch.tensor(
        [[0.1, 0.2, 0.3, 0.15, 0.25], [0.2, 0.1, 0.1, 0.2, 0.4], [0.05, 0.05, 0.2, 0.1, 0.6]]
    )
    outcomes = mass.log(), torch.tensor([2, -1, 0]), torch.tensor([0, 1, 2]), 2
    leads = [0.3 - 0.1, 0.3 - 0.2, 0.6 - 0.4]

    term = losses.deephit(*outcomes, ranking=2, sigma=0.5) - losses.deephit(*outcomes)

    assert term == close(2 * np.mean([math.exp(-lead / 0.5) for lead in leads]))


@pytest.mark.parametrize(("cause", "interval"), [(1, 2), (0, 3), (3, 0), (-2, 0), (1, -1)])
def test_deephit_refuses_an_outcome_that_has_no_cell(cause, interval):
    with pytest.raises(ValueError, match="outside the 2 causes and 2 intervals"):
        losses.deephit(MASS[None], torch.tensor([cause]), torch.tensor([interval]), 2)


def test_info_nce_is_equation_7_among_the_patients_who_have_both_modalities():
    embeddings = torch.randn(4, 3, 5)
    present = torch.tensor([[1, 1, 0], [1, 1, 1], [1, 1, 0], [0, 1, 1]]).bool()
    embeddings[~present] = math.nan
    terms = []
    for one, other, rows in [(0, 1, [0, 1, 2]), (1, 0, [0, 1, 2]), (1, 2, [1, 3]), (2, 1, [1, 3])]:
        for row in rows:
            cosines = torch.cosine_similarity(embeddings[row, one], embeddings[:, other], dim=-1)
            scores = torch.exp(cosines / 0.2)
            terms.append(-math.log(scores[row] / scores[rows].sum()))

    assert losses.info_nce(embeddings, present, 0.2) == close(np.mean(terms))


def test_dice_lays_the_box_around_the_tissue_over_the_axial_projection():
    cam = torch.zeros(1, 3, 2, 2)
    cam[0, 1, 0, 1] = 5
    cells = torch.tensor([[[10, 40], [10, 41], [11, 40], [11, 41], [0, 0]]])
    valid = torch.tensor([[True, True, True, True, False]])

    def loss(*attention):
        return losses.consistency_dice(cam, torch.tensor([[*attention, math.nan]]), cells, valid)

    assert loss(0, 1, 0, 0) == pytest.approx(0, abs=0.001)
    assert loss(0, 0, 1, 0) == pytest.approx(1, abs=0.02)
    assert loss(0, 0.5, 0.5, 0) == pytest.approx(1 - 2 / 3, abs=0.01)


def test_feature_consistency_compares_what_is_salient_and_does_not_reward_collapse():
    feature_map, tiles = torch.randn(3, 3, 2, 2, 2), torch.randn(3, 3, 3)
    feature_map[:, :, 1, 0, 1], tiles[:, 1], tiles[:, 2] = torch.eye(3), torch.eye(3), math.nan
    cam = -torch.ones(3, 2, 2, 2)
    cam[:, 1, 0, 1] = 2
    attention, valid = torch.eye(3)[[1, 1, 1]], torch.tensor([[True, True, False]] * 3)

    agreed = losses.consistency_features(cam, feature_map, attention, tiles, valid, 0.5)
    collapsed = losses.consistency_features(cam, feature_map**0, attention, tiles**0, valid)

    assert agreed == close(-math.log(math.e**2 / (math.e**2 + 2)))
    assert collapsed == close(math.log(3))


def test_segmentation_is_dice_plus_cross_entropy():
    logits, masks = torch.randn(2, 1, 4, 4, 4), torch.rand(2, 4, 4, 4) < 0.3
    guess, truth = logits.sigmoid().flatten(1), masks.flatten(1).float()
    dice = 2 * (guess * truth).sum(1) / (guess + truth).sum(1)

    expected = 1 - dice.mean() + functional.binary_cross_entropy(guess, truth)

    assert losses.segmentation(logits, masks) == close(expected)


def every_loss(values, taught):
    """Each loss of `values` (4, 9), for a batch that has something to teach or one that has not."""
    flags, order = torch.full((4,), taught), torch.arange(4)
    labels, valid = flags.long() - 1, flags[:, None].expand(4, 3)
    cam, attention = values[:, :8].reshape(4, 2, 2, 2).abs(), values[:, :3].softmax(1)
    feature_map, tiles = torch.stack([cam, -cam, cam**2], 1), values.reshape(4, 3, 3)
    return [
        losses.smoothed(values, labels, 0.1),
        losses.focal(values, labels, torch.ones(9), 2),
        losses.cox(values[:, 0], flags, order, order * 0),
        losses.deephit(values, flags.long(), order * flags, 2, ranking=1),
        losses.info_nce(tiles, valid, 0.1),
        losses.consistency_dice(cam, attention, torch.arange(6).view(3, 2).expand(4, 3, 2), valid),
        losses.consistency_features(cam, feature_map, attention, tiles, valid),
        losses.segmentation(cam[flags, None], cam[flags] > 1),
    ]


@pytest.mark.parametrize("taught", [True, False])
def test_a_loss_and_its_gradient_are_zero_just_when_there_is_nothing_to_learn(taught):
    values = torch.randn(4, 9, requires_grad=True)

    for loss in every_loss(values, taught):
        (gradient,) = torch.autograd.grad(loss, values, retain_graph=True)
        assert gradient.isfinite().all()
        assert bool(loss != 0) == bool(gradient.any()) == taught


def test_autocast_changes_no_loss():
    values = torch.randn(4, 9).bfloat16()
    expected = every_loss(values, True)

    with torch.autocast("cpu", torch.bfloat16):
        found = every_loss(values, True)

    assert {loss.dtype for loss in found} == {torch.float32}
    assert torch.stack(found).tolist() == close_all(expected)


def close_all(expected):
    return pytest.approx([float(value) for value in expected], rel=1e-5)


def pulls(balance, steps, heights=(1.0, 1.0)):
    """The gradient that each of two tasks sends back, when one is ten times as steep."""
    for _ in range(steps):
        shared = torch.zeros(2, requires_grad=True)
        tasks = {"gentle": heights[0] + shared[0], "steep": heights[1] + 10 * shared[1]}
        balance(tasks, shared).backward()
    return shared.grad.tolist()


WEIGHTS = {"gentle": 1.0, "absent": 0.3, "steep": 2.0}


@pytest.mark.parametrize("kind", ["fixed", "uncertainty", "gradnorm", "gradnorm_published"])
def test_a_balance_starts_from_the_given_weights_and_always_validates_with_them(kind):
    balance = Balance(kind, {**WEIGHTS, "off": 0})

    assert pulls(balance, 1) == close_all([1, 20])
    pulls(balance, 5)
    assert pulls(balance.eval(), 1) == close_all([1, 20])
    assert balance({"steep": torch.tensor(3.0), "off": torch.tensor(1.0)}, torch.ones(1)) == 6
    assert balance.train()({}, torch.ones(1, requires_grad=True)) == 0
    with pytest.raises(ValueError, match="other has no weight"):
        balance({"other": torch.tensor(1.0)}, torch.ones(1))


def test_gradnorm_evens_out_the_gradients_and_favours_the_task_that_has_learnt_less():
    balance, resumed = Balance("gradnorm", WEIGHTS), Balance("gradnorm", WEIGHTS)

    assert pulls(balance, 200) == pytest.approx([30 / 11, 30 / 11], rel=1e-3)
    resumed.load_state_dict(balance.state_dict())
    gentle, steep = pulls(resumed, 200, heights=(0.25, 1.0))
    assert steep / gentle == pytest.approx(4**1.5, rel=1e-3)
    assert resumed.adapted[1] == close(0.3)


def test_the_published_gradnorm_starves_the_gentler_task_but_stays_finite():
    assert pulls(Balance("gradnorm_published", WEIGHTS), 200) == pytest.approx([0.01, 30], rel=0.05)


def test_uncertainty_settles_where_each_variance_is_its_tasks_loss():
    balance = Balance("uncertainty", WEIGHTS)
    optimiser = torch.optim.SGD(balance.parameters(), 0.1)
    for _ in range(100):
        optimiser.zero_grad()
        pulls(balance, 1, heights=(0.5, 4.0))
        optimiser.step()

    assert torch.exp(2 * balance.log_sigma).tolist() == close_all([0.5, 1 / 0.6, 4])
