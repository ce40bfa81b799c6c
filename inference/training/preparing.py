"""What is fitted before any model: the missingness check, projections, imputation and selection."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata
from sklearn.decomposition import PCA
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.linear_model import BayesianRidge
from sklearn.model_selection import StratifiedKFold

from inference.errors import ModelError
from inference.fitted import Chain, Columns, Equation, Project
from inference.geometry import Array
from inference.recipe import Method
from inference.training import families
from inference.training.outcomes import Outcomes


@dataclass(frozen=True)
class Preparation:
    """The fitted steps, and the variables that they give the network."""

    projections: tuple[Project, ...]
    chain: Chain

    @property
    def variables(self) -> list[str]:
        return list(self.chain.equations)

    def rows(self, raw: Columns) -> Array:
        columns = dict(raw)
        for projection in self.projections:
            projection.fill(columns)
        self.chain.fill(columns)
        return np.stack([columns[name] for name in self.variables], axis=1).astype(np.float32)


def take(columns: Columns, index: Array) -> Columns:
    return {name: values[index] for name, values in columns.items()}


def prepare(
    raw: Columns, owners: dict[str, str], method: Method, only: Sequence[str] | None = None
) -> Preparation:
    """Leaves out what is mostly missing or never varies. `owners` is the declaration's
    `variables`."""
    columns: Columns = {}
    projections = []
    for owner in dict.fromkeys(owners.values()):
        block = np.stack([raw[name] for name in owners if owners[name] == owner], axis=1)
        seen = block[~np.isnan(block).any(axis=1)]
        if (
            len(seen) < max(2, (1 - method.max_missing) * len(block))
            or not np.ptp(seen, axis=0).any()
        ):
            continue
        if owner in owners:
            columns[owner] = raw[owner]
            continue
        fitted = PCA(
            min(method.components, len(seen) - 1, seen.shape[1]), random_state=method.seed
        ).fit(seen)
        projection = Project(
            variable=owner,
            mean=fitted.mean_.round(7).tolist(),
            axes=fitted.components_.round(7).tolist(),
        )
        projected = dict(raw)
        projection.fill(projected)
        if only is None or not set(only).isdisjoint(projection.gives):
            projections.append(projection)
            columns |= {name: projected[name] for name in projection.gives}
    columns = {name: values for name, values in columns.items() if only is None or name in only}
    if not columns:
        raise ModelError("no input both varies and is present for enough of the patients")
    return Preparation(tuple(projections), chain(columns, method.seed))


def chain(columns: Columns, seed: int) -> Chain:
    """Every variable gets an equation, since a new patient may lack what no earlier one did."""
    values = np.stack(list(columns.values()), axis=1)
    low, high = np.nanmin(values, axis=0), np.nanmax(values, axis=0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        imputer = IterativeImputer(
            initial_strategy="median",
            skip_complete=True,
            min_value=low,
            max_value=high,
            random_state=seed,
        )
        completed = imputer.fit_transform(values)
    centre, spread = completed.mean(axis=0), completed.std(axis=0)
    equations = {}
    for index, name in enumerate(columns):
        seen = ~np.isnan(values[:, index])
        others = (completed - centre) / spread * (np.arange(len(columns)) != index)
        line = BayesianRidge().fit(others[seen], values[seen, index])
        weights = line.coef_ / spread
        equations[name] = Equation(
            start=np.median(values[seen, index]),
            low=low[index],
            high=high[index],
            intercept=line.intercept_ - weights @ centre,
            weights=weights.tolist(),
        )
    return Chain(equations=equations)


def rank(rows: Array, outcomes: Outcomes, method: Method) -> list[int]:
    """Columns by their permutation importance to a random forest, on held-out patients.

    One that correlates with a more important one (Spearman) is left out.
    """
    count = rows.shape[1]
    importance, generator = np.zeros(count), np.random.default_rng(method.seed)
    for fitted, held in StratifiedKFold(3, shuffle=True, random_state=method.seed).split(
        rows, outcomes.happened
    ):
        forest = families.fit(
            "random_forest", {"min_samples_leaf": 8}, rows[fitted], outcomes[fitted], method.seed
        )
        shuffled = np.tile(rows[held], (count, 2, 1, 1))
        for column in range(count):
            shuffled[column, ..., column] = generator.permuted(
                shuffled[column, ..., column], axis=1
            )
        risks = forest.risk(shuffled.reshape(-1, count))[:, -1].reshape(count, 2, -1)
        importance -= [sum(map(outcomes[held].concordance, repeats)) for repeats in risks]
    correlation = np.atleast_2d(np.corrcoef(rankdata(rows, axis=0), rowvar=False))
    kept: list[int] = []
    for column in np.argsort(-importance, kind="stable").tolist():
        if all(abs(correlation[column, other]) < method.max_correlation for other in kept):
            kept.append(column)
    return kept
