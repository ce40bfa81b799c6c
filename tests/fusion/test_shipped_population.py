"""Whom the shipped `urofusion-x` scores, and from which specimen."""

import json

import pytest

from gateway.demo.records import condition, observation, procedure
from tests.fusion.urology import (
    BLADDER,
    KIDNEY,
    MAN,
    PROSTATE,
    REPORTED,
    TRANSURETHRAL,
    reworded,
    risk,
    used,
)
from tests.ward import KIDNEY_ROUTE, kidney_study, open_ward


@pytest.mark.parametrize(
    ("resources", "why"),
    [
        (KIDNEY[:1], "shows no nephrectomy"),
        (reworded(KIDNEY, "pT3a pN0", ""), "awaiting a usable value for: Pathological T stage"),
        (reworded(KIDNEY, "Clear cell renal", "Papillary renal"), "histology is not one"),
        (
            reworded(KIDNEY, "Histologic type: Clear cell renal cell carcinoma", ""),
            "not known to be of the clear-cell",
        ),
        (reworded(KIDNEY, "pT3a", "ypT3a"), "treated before surgery"),
        (TRANSURETHRAL, "shows no nephrectomy, cystectomy"),
        (reworded(PROSTATE, "Secondary pattern: 3", ""), "for: Secondary Gleason pattern"),
        (
            reworded(
                reworded(PROSTATE, "radical prostatectomy", "transurethral resection"),
                "26294005",
                "90199006",
            ),
            "or radical prostatectomy",
        ),
        ([*PROSTATE, procedure("P1", "beams", "108290001", "2016-03-20")], "was irradiated"),
        (
            reworded(reworded(BLADDER, "pT2", "pT1"), "pT3b pN1", "pT1 pN0"),
            "does not invade muscle",
        ),
        ([*BLADDER, procedure("P1", "drugs", "367336001", "2020-03-20")], "treated before surgery"),
        (
            reworded(PROSTATE, "Acinar adenocarcinoma", "Small cell carcinoma"),
            "histology is not one",
        ),
        (
            [*PROSTATE, observation("P1", "m", "21907-1", "2020-03-20", "cM1b")],
            "distant metastases",
        ),
        ([condition("P1", "lung", "C34.1", "2020-03-01")], "the record shows no dated"),
    ],
)
def test_a_patient_outside_tcgas_populations_is_not_scored(score, resources, why):
    assert why in score(*resources, code=3)


def test_a_cystectomy_long_after_the_first_resection_is_the_surgery_that_counts(score):
    early = reworded(reworded(TRANSURETHRAL, "2020-03", "2017-03"), "pT2", "pT1")
    assert risk(score(*early, *BLADDER[3:])) == risk(score(*BLADDER))


def test_a_stage_that_this_cancer_has_no_number_for_is_named(score):
    notes = score(*reworded(KIDNEY, "Grade: G3", "Grade: High grade")).basis.notes
    assert "Grade was not used: this cancer's model takes no high" in notes


@pytest.mark.parametrize("resources", [KIDNEY, PROSTATE])
def test_any_positive_nodes_are_positive(score, resources):
    first, *others = (risk(score(*reworded(resources, "pN0", f"pN{n}"))) for n in (1, 2, 3))
    assert others == [first, first] and first != risk(score(*resources))


LATER = reworded(reworded(PROSTATE, "2020-04", "2020-08"), '"P1-', '"P1-second-')


@pytest.fixture
def ward(tmp_path, monkeypatch):
    with open_ward(tmp_path, monkeypatch, routes=[KIDNEY_ROUTE | {"model": "urofusion-x"}]) as ward:
        yield ward


def test_score_asks_which_of_two_tumours_is_meant(score):
    assert "kidney and prostate; choose with --organ" in score(*KIDNEY, *LATER, code=2)
    assert used(score(*KIDNEY, *LATER, options=["--organ", "prostate"]))["cohort"] == "PRAD"
    assert "no bladder tumour" in score(*KIDNEY, options=["--organ", "bladder"], code=3)


def test_a_case_never_becomes_another_organs(ward):
    kidney = ward.record(MAN, *KIDNEY).receive(kidney_study(tumours=())).settle().case
    ward.operator.supply(kidney["id"], "pt", "pT4", "a letter", "not in the EHR")
    ward.settle()
    for resource in KIDNEY:
        ward.erase(resource["id"])
    cases = {case["id"]: case for case in ward.record(*LATER).settle().cases()}
    assert cases.pop(kidney["id"])["state"] == "withdrawn"
    assert [(ward.used(c)["cohort"], ward.used(c)["pt"]) for c in cases.values()] == [
        ("PRAD", "T3a")
    ]


def test_an_operator_cannot_give_a_tumour_another_organs_model(ward):
    case = ward.record(MAN, *KIDNEY).receive(kidney_study()).settle().case
    ward.operator.supply(case["id"], "cohort", "BLCA", "a letter", "a slip")
    assert (ward.settle().case["state"], ward.case["reason"]) == (
        "held",
        "BLCA is no cancer of the kidney, which this case is about",
    )


def test_each_of_two_cancers_is_a_case_with_its_own_pathology(ward):
    ward.record(MAN, *KIDNEY, *LATER).receive(kidney_study()).settle()
    found = [ward.used(case) for case in ward.cases()]
    assert sorted(
        (each["cohort"], each.get("grade"), each.get("gleason_primary")) for each in found
    ) == [
        ("KIRC", "G3", None),
        ("PRAD", None, 4),
    ]


@pytest.mark.parametrize(
    "heading",
    ["Specimen: Bladder tumor chips", "Specimen: Bladder tumor, resection\nProcedure: TURBT"],
)
def test_a_transurethral_report_is_told_by_its_date_whatever_its_wording(score, heading):
    first = reworded(TRANSURETHRAL, "Bladder, transurethral resection", json.dumps(heading)[1:-1])
    cystectomy, pathology = BLADDER[3:]
    assert "shows no nephrectomy, cystectomy" in score(*first, code=3)
    assert "Pathological T stage" in score(*first, cystectomy, code=3)
    early = reworded(first, "2020-03", "2018-03")
    for known in ([*first, pathology], [*early, cystectomy, pathology], [*early, pathology]):
        assert used(score(*known))["pt"] == "T3b"


def test_a_bladder_stage_with_no_operation_may_be_a_transurethral_ones(score):
    stage = observation("P1", "pt", "21899-0", REPORTED, "pT2")
    assert "shows no nephrectomy, cystectomy" in score(BLADDER[0], stage, code=3)


@pytest.mark.parametrize(("resources", "code"), [(KIDNEY, "N1"), (PROSTATE, "N1"), (BLADDER, "N2")])
def test_an_old_transurethral_resection_hides_no_later_value(score, resources, code):
    unstaged = reworded(reworded(resources, " pN0", ""), " pN1", "")
    nodes = observation("P1", "pn", "21900-6", REPORTED, f"p{code}")
    old = procedure("P1", "turp", "90199006", "2015-01-01")
    assert used(score(*unstaged, nodes, old))["pn"] == code


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("radical cystectomy", "radical cystectomy (status post TURBT)"),
        ("Bladder, radical cystectomy", "Bladder and prostate, cystoprostatectomy"),
    ],
)
def test_a_cystectomy_in_other_words_is_the_same(score, old, new):
    assert risk(score(*reworded(BLADDER, old, new))) == risk(score(*BLADDER))


def worded(text, day):
    return procedure("P1", "other", "", day) | {"code": {"text": text}}


def test_another_organs_treatment_changes_nothing(score):
    assert risk(score(*BLADDER, worded("Ovarian cystectomy", "2010-01-01"))) == risk(
        score(*BLADDER)
    )
    assert risk(score(*KIDNEY, worded("Radiotherapy", "2006-01-01"))) == risk(score(*KIDNEY))


@pytest.mark.parametrize(
    ("resources", "why"),
    [
        ([*PROSTATE, worded("Brachytherapy of prostate", "2015-01-01")], "was irradiated"),
        ([*PROSTATE, worded("Androgen deprivation therapy", "2020-03-10")], "before surgery"),
        ([*KIDNEY, worded("Right kidney cryoablation", "2020-03-10")], "shows no nephrectomy"),
    ],
)
def test_other_treatment_before_surgery_is_outside_the_population(score, resources, why):
    assert why in score(*resources, code=3)
