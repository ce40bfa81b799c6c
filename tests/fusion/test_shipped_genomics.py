"""Mutations and expression, as the shipped `urofusion-x` takes them."""

import pandas as pd
import pytest

from gateway.demo import records
from gateway.demo.records import LOINC, concept, observation, quantity, report
from inference.repository import SHIPPED, Repository
from tests.fusion.urology import KIDNEY, REPORTED, risk, used

MANIFEST = Repository(SHIPPED).get("urofusion-x").manifest
GENES = MANIFEST.inputs["mutations"].panel.genes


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
        ({"code": {"text": "Paired tumor and germline panel"}}, True),
        ({"specimen": [{"display": "Peripheral blood"}]}, False),
        ({"specimen": [{"display": "Lung, biopsy"}]}, False),
        ({"specimen": [{"display": "Left kidney"}]}, False),
        ({"specimen": [{"display": "Skin of back, excision"}]}, False),
        ({"specimen": [{"display": "FFPE tumor tissue, block A3"}]}, True),
        ({"specimen": [{"display": "Kidney tumor with matched blood normal"}]}, True),
        ({"specimen": [{"display": "Peripheral blood"}, {"display": "Kidney tumour"}]}, True),
    ],
)
@pytest.mark.parametrize("grouped", [False, True])
def test_only_a_standing_test_of_the_tumour_gives_mutations(score, changes, counts, grouped):
    found = records.mutations("P1", REPORTED, ["VHL", "TP53"], ["VHL"])
    group = observation("P1", "group", "81247-9", REPORTED, "", hasMember=listing(found)["result"])
    result = score(*KIDNEY, *found, group, listing([group] if grouped else found, **changes))
    assert used(result).get("mutations", "")[:3] == "VHL" * counts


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
