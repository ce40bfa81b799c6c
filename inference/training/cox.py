"""What scikit-survival's Cox model lacks: its uncertainty, and a quick fit with a prior.

Ties are Breslow's.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv

from inference.geometry import Array

_RIDGE = 1e-6
_NEWTON_STEPS = 50


def coefficients(rows: Array, event: Array, days: Array) -> Array:
    return CoxPHSurvivalAnalysis(alpha=_RIDGE).fit(rows, Surv.from_arrays(event, days)).coef_


@dataclass(frozen=True)
class RiskSets:
    """For each event, in order of time: the weight of those at risk, and their mean covariates."""

    times: Array
    totals: Array
    means: Array
    information: Array

    @cached_property
    def covariance(self) -> Array:
        return np.linalg.inv(self.information + _RIDGE * np.eye(len(self.information)))

    @classmethod
    def of(cls, rows: Array, event: Array, days: Array, beta: Array) -> "RiskSets":
        order = np.argsort(days, kind="stable")
        rows, event, days = rows[order], event[order], days[order]
        weights = np.exp(rows @ beta)
        first = np.searchsorted(days, days[event], side="left")

        def at_risk(values: Array) -> Array:
            return np.cumsum(values[::-1], axis=0)[::-1][first]

        totals = at_risk(weights)
        means = at_risk(weights[:, None] * rows) / totals[:, None]
        exposure = np.append(0, np.cumsum(1 / totals))[
            np.searchsorted(days[event], days, side="right")
        ]
        information = (rows * (weights * exposure)[:, None]).T @ rows - means.T @ means
        return cls(days[event], totals, means, information)

    def baseline(self, day: float) -> tuple[float, float, Array]:
        """The log cumulative hazard at zero covariates, its variance, and its covariance with
        beta."""
        count = int(np.searchsorted(self.times, day, side="right"))
        # Before the first event, half an event keeps the hazard above zero.
        events = np.ones(count) if count else np.array([0.5])
        totals, means = self.totals[: len(events)], self.means[: len(events)]
        hazard = np.sum(events / totals)
        drift = (events / totals) @ means / hazard
        variance = np.sum(events / totals**2) / hazard**2 + drift @ self.covariance @ drift
        return float(np.log(hazard)), float(variance), -self.covariance @ drift


def likelihood(scores: Array, event: Array, days: Array) -> float:
    """The log partial likelihood."""
    order = np.argsort(days, kind="stable")
    at_risk = np.logaddexp.accumulate(scores[order][::-1])[::-1]
    return float(np.sum(scores[event] - at_risk[np.searchsorted(days[order], days[event])]))


def penalised(rows: Array, event: Array, days: Array, penalties: Array, prior: float = 0) -> Array:
    """By Newton's method. Each coefficient's penalty is the precision of a normal prior on it."""

    def objective(beta: Array) -> float:
        return likelihood(rows @ beta, event, days) - float(penalties @ (beta - prior) ** 2) / 2

    beta = np.full(rows.shape[1], float(prior))
    best = objective(beta)
    for _ in range(_NEWTON_STEPS):
        sets = RiskSets.of(rows, event, days, beta)
        slope = rows[event].sum(axis=0) - sets.means.sum(axis=0) - penalties * (beta - prior)
        step = np.linalg.solve(sets.information + np.diag(penalties), slope)
        if slope @ step < 1e-8:
            break
        while (reached := objective(beta + step)) < best:
            step /= 2
        beta, best = beta + step, reached
    return beta
