"""The shipped `urofusion-x`, on records and on TCGA's own tables."""

import numpy as np
import pandas as pd
import pytest
from sksurv.metrics import concordance_index_censored
from sksurv.nonparametric import kaplan_meier_estimator

from inference.repository import SHIPPED, Repository
from tests.conftest import TCGA
from tests.fusion.urology import BLADDER, KIDNEY, PROSTATE, risk, used

MANIFEST = Repository(SHIPPED).get("urofusion-x").manifest


def test_it_offers_only_the_branches_that_were_trained():
    assert MANIFEST.modalities == ("genomics", "clinical") == tuple(MANIFEST.fusion.branches)
    assert {spec.modality for spec in MANIFEST.inputs.values()} == {"genomics", "clinical"}


@pytest.mark.parametrize(
    ("resources", "outcome", "row"),
    [
        (
            KIDNEY,
            "death",
            {"cohort": "KIRC", "pt": "T3a", "pn": "N0", "grade": "G3", "hemoglobin_cat": "Low"},
        ),
        (
            BLADDER,
            "death",
            {
                "cohort": "BLCA",
                "pt": "T3b",
                "pn": "N1",
                "grade": "High Grade",
                "lymphovascular_invasion": "YES",
            },
        ),
        (
            PROSTATE,
            "progression",
            {"cohort": "PRAD", "pt": "T3a", "pn": "N0", "residual_tumor": "R1", "psa_preop": 12}
            | {"gleason_primary": 4, "gleason_secondary": 3},
        ),
    ],
)
def test_a_record_and_its_row_in_tcgas_words_give_one_risk(score, predict, resources, outcome, row):
    result = score(*resources)
    (found,) = predict([{"patient_id": "P1", "age": 65, "sex": "male", **row}])
    assert (used(result)["cohort"], result.findings[0].predictions[0].outcome) == (
        row["cohort"],
        outcome,
    )
    assert (float(found["risk"]), found["outcome"]) == (
        pytest.approx(risk(result), abs=1e-5),
        outcome,
    )
    # What only another cancer takes is not missing.
    assert "Primary Gleason pattern" not in result.basis.missing


def test_tcgas_clinical_table_is_scored_as_it_is(predict, shared):
    table = pd.read_csv(shared / TCGA)
    table["risk"] = [float(row["risk"] or "nan") for row in predict(table)]
    assert set(table.dropna(subset="risk").cohort) == {"KIRC", "BLCA", "PRAD"}
    # The README of the data has ridge Cox on clinical values at 0.77, 0.67 and 0.72, held out.
    for cohort, outcome, least in (
        ("KIRC", "os", 0.76),
        ("BLCA", "os", 0.66),
        ("PRAD", "pfi", 0.71),
    ):
        own = table[(table.cohort == cohort) & (table[f"{outcome}_days"] > 0)]
        assert own.risk.notna().mean() > 0.88
        own = own.dropna(subset="risk")
        event, days = own[f"{outcome}_event"].astype(bool), own[f"{outcome}_days"]
        assert concordance_index_censored(event, days, own.risk)[0] > least
        times, free = kaplan_meier_estimator(event, days)
        assert own.risk.mean() == pytest.approx(
            1 - free[np.searchsorted(times, 1826) - 1], abs=0.04
        )
