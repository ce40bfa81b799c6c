"""The pieces of a fused model, each against an independent calculation."""

import gzip

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn.metrics import mutual_info_score
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv

from gateway.cohorts import pathways
from gateway.errors import UsageError
from inference.fusion.counts import Stabiliser
from inference.networks import mixing
from inference.networks.pathways import PathwayNetwork
from inference.networks.tabular import TabTransformer
from inference.training import cox
from inference.training.fused import genes

KINDS = ("gaussian", "published", "ungated", "concatenation", "attention")


def test_the_ridge_fit_is_scikit_survivals():
    random = np.random.default_rng(0)
    rows, penalties = random.normal(size=(120, 4)), np.array([0.1, 1, 10, 100])
    days, event = np.ceil(random.exponential(20 / np.exp(rows[:, 0]))), random.random(120) < 0.7
    expected = CoxPHSurvivalAnalysis(alpha=penalties).fit(rows, Surv.from_arrays(event, days)).coef_
    assert cox.penalised(rows, event, days, penalties) == pytest.approx(expected, abs=1e-4)


def negative_binomial(random, means, dispersion):
    return random.poisson(random.gamma(1 / dispersion, means * dispersion)).astype(float)


def test_stabilised_counts_vary_alike_at_every_level_and_depth():
    random = np.random.default_rng(0)
    means, depths = np.geomspace(5, 50_000, 400), random.uniform(0.6, 1.6, (200, 1))
    counts = negative_binomial(random, means * depths, 0.1 + 2 / means)
    stabiliser = Stabiliser.fit(counts)
    assert (stabiliser.asymptote, stabiliser.extra) == pytest.approx((0.1, 2), rel=0.15)
    values = stabiliser.apply(counts)
    # By the delta method, the deviation is the root of the asymptote, in units of log 2.
    assert values.std(axis=0).reshape(4, -1).mean(axis=1) == pytest.approx(
        0.1**0.5 / np.log(2), rel=0.12
    )
    assert values[:, -1].mean() == pytest.approx(np.log2(50_000), abs=0.2)
    assert stabiliser.apply(3 * counts[:1]) == pytest.approx(values[:1])
    assert np.isnan(stabiliser.apply(np.full((1, 400), np.nan))).all()


def test_mutual_information_is_scikit_learns_less_its_bias():
    random = np.random.default_rng(0)
    early = random.integers(2, size=301)
    values = random.normal(size=(301, 3)) + early[:, None] * [0, 0.5, 2]
    thirds = (values.argsort(0).argsort(0) - 1).clip(0) // 100
    expected = [mutual_info_score(early, column) - 1 / 301 for column in thirds.T]
    assert genes.information(values, early, np.zeros(301, int)) == pytest.approx(expected)


def test_a_pathway_that_repeats_another_is_left_out():
    sets = {
        "big": "A B C D E",
        "copy": "A B C D X",
        "other": "F G H",
        "tiny": "I J",
        "absent": "X Y Z",
    }
    chosen = genes.pathways_over(
        set("ABCDEFGHIJ"), {n: frozenset(g.split()) for n, g in sets.items()}, 9
    )
    assert chosen == {"big": "A B C D E", "other": "F G H"}


def test_algorithm_1_is_as_printed():
    torch.manual_seed(0)
    mixer, embeddings = mixing.mixer("published", 3, 5), torch.randn(1, 3, 5)
    torch.nn.init.zeros_(mixer.gate.company.weight)
    torch.nn.init.zeros_(mixer.gate.company.bias)
    weight, bias = (p.detach().numpy() for p in mixer.gate.content.parameters())
    expected = sum(softmax(expit(weight @ f + bias) * f) for f in embeddings[0, [0, 2]].numpy())
    found = mixer(embeddings, torch.tensor([[True, False, True]]))[0].detach().numpy()
    assert found == pytest.approx(5 * expected, abs=1e-5)


def test_the_ungated_product_is_the_mean_of_the_multiplied_densities():
    torch.manual_seed(0)
    mixer, means = mixing.mixer("ungated", 2, 1), torch.tensor([[[1.5], [-0.4]]])
    grid, precisions = np.linspace(-10, 10, 20_001), mixer.precision(means).detach().numpy().ravel()
    density = np.exp(-(grid**2 + precisions @ (grid - means.numpy().reshape(2, 1)) ** 2) / 2)
    found = mixer(means, torch.ones(1, 2, dtype=torch.bool)).item()
    assert found == pytest.approx(grid @ density / density.sum(), abs=1e-5)


@given(st.sampled_from(KINDS), st.lists(st.booleans(), min_size=3, max_size=3), st.integers(0, 99))
def test_no_kind_of_fusion_sees_an_absent_modality(kind, present, seed):
    torch.manual_seed(seed)
    attend, mixer, has = mixing.CoAttention(4), mixing.mixer(kind, 3, 4), torch.tensor([present])
    one = torch.randn(1, 3, 4)
    other = torch.where(has[..., None], one, 50 * torch.randn(1, 3, 4))
    assert torch.equal(mixer(attend(one, has), has), mixer(attend(other, has), has))


@pytest.mark.parametrize("kind", ["gcn", "sage"])
def test_a_genes_value_reaches_only_genes_that_share_a_pathway(kind):
    torch.manual_seed(0)
    members = torch.tensor([[1, 1, 0, 0, 0], [0, 0, 1, 1, 0]]).bool()
    network = PathwayNetwork(torch.arange(5)[:, None], members, kind, 3, 2, 0)
    network.out = torch.nn.Identity()
    # The third group has the gene that is in no pathway.
    reached = network(torch.eye(5)).reshape(5, 3, 3).abs().sum(2) > 0
    assert reached.int().tolist() == [[1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize("kind", ["gcn", "sage"])
def test_passing_through_pathways_is_the_normalised_adjacency_matrix(kind):
    members = np.random.default_rng(0).random((4, 12)) < 0.3
    edges = sum(np.outer(row, row) / row.sum() for row in members) * (1 - np.eye(12))
    if kind == "gcn":
        degree = (edges + np.eye(12)).sum(1)
        expected = (edges + np.eye(12)) / np.sqrt(np.outer(degree, degree))
    else:
        expected = edges / edges.sum(1, keepdims=True).clip(1e-9)
    network = PathwayNetwork(torch.arange(12)[:, None], torch.tensor(members), kind, 3, 2, 0)
    assert network.neighbours(torch.eye(12)).numpy() == pytest.approx(expected, abs=1e-6)


def test_a_value_between_categories_gets_a_mix_of_their_tokens():
    network = TabTransformer(torch.tensor([[0.0, 1, 3, 3]]), 4, 1, 0)
    network.blocks = network.out = torch.nn.Identity()
    one, two, three, beyond = network(torch.tensor([[1.0], [2], [3], [9]]))
    assert torch.allclose(two, (one + three) / 2, atol=1e-6) and torch.allclose(beyond, three)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("sets.gmt", "Repair\tR-1\tBRCA2\tatm\tHLA_A\r\n\r\n"),
        ("sets.csv", 'Gene sets\n\nID;Name;Genes\n1;Repair;"brca2, ATM; HLA-A"\n'),
        ("long.tsv", "name\tgenes\nRepair\tBRCA2\nRepair\tATM\nRepair\tHLA-A\n"),
        ("sets.csv.gz", "name,genes\nRepair,BRCA2 ATM HLA-A\n"),
    ],
)
def test_gene_sets_as_people_save_them(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(gzip.compress(content.encode()) if name.endswith(".gz") else content.encode())
    assert pathways.read(path) == {"Repair": {"BRCA2", "ATM", "HLA-A"}}


def test_a_file_of_no_gene_sets_is_refused(tmp_path):
    (tmp_path / "sets.gmt").write_text("name,genes\nRepair,ATM\n")
    with pytest.raises(UsageError, match="lists no pathway"):
        pathways.read(tmp_path / "sets.gmt")
