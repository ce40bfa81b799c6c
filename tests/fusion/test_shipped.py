"""The shipped `urofusion-x`, on records and on TCGA's own tables."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
from sksurv.metrics import concordance_index_censored
from sksurv.nonparametric import kaplan_meier_estimator

from gateway.demo import records
from gateway.demo.records import LOINC, concept, condition, observation, procedure, quantity, report
from inference.repository import SHIPPED, Repository
from inference.values import Result
from tests.conftest import TCGA
from tests.ward import KIDNEY_ROUTE, kidney_study, open_ward

MANIFEST = Repository(SHIPPED).get("urofusion-x").manifest
GENES = MANIFEST.inputs["mutations"].panel.genes
SURGERY, REPORTED = "2020-04-15", "2020-04-20"
MAN = records.patient("P1", "male", "1955-01-15")


def specimen(text, day=REPORTED, name="report"):
    return report("P1", name, day, text)


KIDNEY = [
    condition("P1", "rcc", "C64.1", "2020-03-01"),
    procedure("P1", "surgery", "116033007", SURGERY),
    observation("P1", "hb", "718-7", "2020-03-05", quantity(11.2, "g/dL")),
    specimen(
        "Right kidney, nephrectomy\nHistologic type: Clear cell renal cell "
        "carcinoma\nGrade: G3\npT3a pN0"
    ),
]
TRANSURETHRAL = [
    condition("P1", "cancer", "C67.9", "2020-03-01"),
    procedure("P1", "turbt", "386792000", "2020-03-02"),
    specimen(
        "Bladder, transurethral resection\nHistologic type: Urothelial carcinoma\npT2",
        "2020-03-05",
        "first",
    ),
]
BLADDER = [
    *TRANSURETHRAL,
    procedure("P1", "surgery", "63016009", SURGERY),
    specimen(
        "Bladder, radical cystectomy\nHistologic type: Urothelial carcinoma\nGrade: High grade\n"
        "Lymphovascular invasion: Present\npT3b pN1"
    ),
]
PROSTATE = [
    condition("P1", "cancer", "C61", "2020-03-01"),
    procedure("P1", "surgery", "26294005", SURGERY),
    observation("P1", "psa", "2857-1", "2020-03-05", quantity(12, "ng/mL")),
    specimen(
        "Prostate, radical prostatectomy\nHistologic type: Acinar "
        "adenocarcinoma\nPrimary pattern: 4\n"
        "Secondary pattern: 3\nMargins: Positive\npT3a pN0"
    ),
]


@pytest.fixture
def score(oncogate, tmp_path):
    def run(*resources, code=0, options=()):
        (tmp_path / "ehr.json").write_text(json.dumps(records.bundle(MAN, *resources)))
        files = ["--fhir", tmp_path / "ehr.json", "--out", tmp_path / "out", *options]
        printed = oncogate("score", "--model", "urofusion-x", *files, code=code)
        if code:
            return " ".join(printed.split())
        content = json.loads((tmp_path / "out/result.json").read_text())
        return Result.model_validate({key: v for key, v in content.items() if key != "status"})

    return run


@pytest.fixture
def predict(oncogate, tmp_path):
    def run(rows, *options, code=0):
        pd.DataFrame(rows).to_csv(tmp_path / "in.csv", index=False)
        oncogate(
            "predict",
            "urofusion-x",
            tmp_path / "in.csv",
            "--out",
            tmp_path / "out.csv",
            *options,
            code=code,
        )
        return list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))

    return run


def risk(result):
    return next(p.probability for p in result.findings[0].predictions if p.months == 60)


def used(result):
    return {each.name: each.value for each in result.basis.used}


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


def reworded(resources, old, new):
    return json.loads(json.dumps(resources).replace(old, new))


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


def test_mutations_come_from_a_genomics_report(score, predict):
    studied = ("BAP1", "TP53", "VHL", "PBRM1", "ZZZ9")
    result = score(*KIDNEY, *records.mutations("P1", REPORTED, studied, ["BAP1", "TP53"]))
    assert result.basis.modalities == ("genomics", "clinical")
    assert used(result)["mutations"].startswith(
        f"BAP1, TP53 mutated, with a result for 4 of the model's {len(GENES)}"
    )
    row = {"patient_id": "P1", "age": 65, "sex": "male", "cohort": "KIRC", "pt": "T3a", "pn": "N0"}
    row |= {"grade": "G3", "hemoglobin_cat": "low"}
    (found,) = predict(
        [row | {"BAP1_mut": 1, "tp53_MUT": "mutated", "VHL_mut": 0, "PBRM1_mut": "no"}]
    )
    assert float(found["risk"]) == pytest.approx(risk(result), abs=1e-5)
    assert risk(result) != risk(score(*KIDNEY, *records.mutations("P1", REPORTED, studied, [])))


@pytest.mark.parametrize(
    ("code", "value", "counts"),
    [
        ("92821-8", quantity(0.2, "1"), False),
        ("92821-8", quantity(0.2, "%"), True),
        ("81258-6", quantity(0.5, "%"), False),
        ("81258-6", quantity(0.35, "1"), True),
    ],
)
def test_a_polymorphism_or_a_faint_variant_is_no_mutation(score, code, value, counts):
    studied, variant = records.mutations("P1", REPORTED, ["VHL"], ["VHL"])
    variant["component"].append({"code": concept(LOINC, code), "valueQuantity": value})
    assert used(score(*KIDNEY, studied, variant))["mutations"].startswith(
        "VHL" if counts else "none"
    )


def listing(observations, **more):
    result = [{"reference": f"Observation/{each['id']}"} for each in observations]
    return report("P1", "genes", REPORTED, "", code={"text": "Gene panel"}, result=result) | more


@pytest.mark.parametrize(
    ("changes", "counts"),
    [
        ({}, True),
        ({"status": "entered-in-error"}, False),
        ({"code": {"text": "Hereditary cancer panel"}}, False),
        ({"specimen": [{"display": "Peripheral blood"}]}, False),
        ({"specimen": [{"display": "Peripheral blood"}, {"display": "Kidney tumour"}]}, True),
    ],
)
def test_only_a_standing_test_of_the_tumour_gives_mutations(score, changes, counts):
    found = records.mutations("P1", REPORTED, ["VHL", "TP53"], ["VHL"])
    assert ("mutations" in used(score(*KIDNEY, *found, listing(found, **changes)))) == counts


def test_a_variant_that_its_implication_calls_benign_is_no_mutation(score):
    studied, variant = records.mutations("P1", REPORTED, ["VHL"], ["VHL"])
    system = "http://hl7.org/fhir/uv/genomics-reporting/CodeSystem/tbd-codes-cs"
    benign = {"code": concept(LOINC, "53037-8"), "valueCodeableConcept": concept(LOINC, "LA6675-8")}
    implication = observation("P1", "meaning", "", REPORTED, "", component=[benign]) | {
        "code": concept(system, "diagnostic-implication"),
        "derivedFrom": [{"reference": f"Observation/{variant['id']}"}],
    }
    assert used(score(*KIDNEY, studied, variant, implication))["mutations"].startswith("none")


def test_a_column_named_only_for_a_gene_is_refused(oncogate, tmp_path):
    (tmp_path / "in.csv").write_text("patient_id,cohort,age,pt,VHL\nP1,KIRC,60,T1a,1\n")
    printed = oncogate(
        "predict", "urofusion-x", tmp_path / "in.csv", "--out", tmp_path / "o", code=2
    )
    assert "VHL_mut or VHL_rna" in " ".join(printed.split())


@pytest.fixture(scope="module")
def profile(shared):
    return pd.read_csv(shared / "tabular/tcga_rna_kirc.csv.gz", index_col=0, nrows=1).iloc[0]


@pytest.mark.parametrize(
    ("scale", "change", "why"),
    [
        ("tcga-zscore", lambda z: z, None),
        ("tpm", lambda z: z, "it is on the tpm scale"),
        ("tcga-zscore", lambda z: 8 + z, "so it is not on the tcga-zscore scale"),
        ("tcga-zscore", lambda z: z[:300], "of the model's"),
    ],
)
def test_expression_counts_only_on_tcgas_scale(score, profile, tmp_path, scale, change, why):
    pd.DataFrame([{"patient_id": "P1", "date": REPORTED, **change(profile)}]).to_csv(
        tmp_path / "rna.csv", index=False
    )
    (tmp_path / "site.toml").write_text(
        f'[ehr]\nfolder = "."\npatient_id_system = "{records.SYSTEM}"\n'
        f'[ehr.expression]\nscale = "{scale}"\ntable = "rna.csv"\n'
    )
    result = score(*KIDNEY, options=["--config", tmp_path / "site.toml"])
    if why:
        assert risk(result) == risk(score(*KIDNEY)) and any(
            why in note for note in result.basis.notes
        )
    else:
        assert "rna" in used(result) and len(result.findings[0].explanation.pathways) == 5


def test_a_table_must_declare_its_scale(predict, profile):
    row = {"age": 60, "cohort": "KIRC", "pt": "T1a", **profile.add_suffix("_rna")}
    scales = {"A": "TCGA-zscore", "B": "", "C": "counts"}
    declared, *others = predict(
        [row | {"patient_id": who, "rna_scale": s} for who, s in scales.items()], "--explain"
    )
    parts = (declared[name] for name in ("reference_risk", "due_to_genomics", "due_to_clinical"))
    assert sum(map(float, parts)) == pytest.approx(float(declared["risk"]), abs=1e-4)
    assert [(other["risk"], "must say tcga-zscore" in other["reason"]) for other in others] == [
        ("", True)
    ] * 2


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
