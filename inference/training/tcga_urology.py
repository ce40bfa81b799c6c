"""TCGA's kidney, bladder and prostate tables, joined into one cohort for UroFusion-X."""

from pathlib import Path

import numpy as np
import pandas as pd

from inference import recipe

COHORTS = ("KIRC", "BLCA", "PRAD")
_INPUTS = (
    "cohort age sex pt pn pm cm grade hemoglobin_cat platelet_cat lymphovascular_invasion "
    "gleason_primary gleason_secondary residual_tumor psa_preop neoadjuvant"
)
# The file, the input, and its scale.
_EXPRESSION = (
    ("tcga_rna_kirc.csv.gz", "rna", "tcga-zscore"),
    ("tcga_rna_blca.csv.gz", "rna", "tcga-zscore"),
    ("tcga_rna_prad_top100.csv.gz", "log_rna", "tcga-log2"),
)
_BAGS = {"slide_regions": "tcga_wsi_hipt_regions.csv.gz", "ct_scans": "mmist_ccrcc_ct.csv.gz"}


def read(clinical: Path, bags: Path | None) -> pd.DataFrame:
    """The other tables lie beside the clinical one. Prostate has too few deaths: it is
    progression."""
    table = pd.read_csv(clinical).set_index("patient_id")
    table = table[table.cohort.isin(COHORTS) & (table.redacted == 0)]
    prostate = table.cohort == "PRAD"
    event, days = (
        table.os_event.mask(prostate, table.pfi_event),
        table.os_days.mask(prostate, table.pfi_days),
    )
    causes = table.dss_competing.map({1: "cancer-death", 2: "other-death"})
    outcome = {
        "event": event.astype(int),
        "days": days,
        "centre": table.site_name,
        "year": table.dx_year.astype("Int64"),
        "label_cause": causes.where(~prostate & (event == 1)),
        "label_bladder_subtype": table.molecular_subtype.where(table.cohort == "BLCA"),
        "label_kidney_subtype": table.molecular_subtype.where(table.cohort == "KIRC"),
        "label_grade": _grade(table),
    }
    parts = [
        table[_INPUTS.split()],
        _score_items(table),
        _mutations(clinical.parent),
        *_expression(clinical.parent),
    ]
    parts += [
        _bags(name, clinical.parent / "restricted" / file, bags)
        for name, file in _BAGS.items()
        if bags
    ]
    return pd.DataFrame(outcome).join(parts)[days > 0].copy().reset_index()


def _grade(table: pd.DataFrame) -> pd.Series:
    named = {
        "G1": "low",
        "G2": "low",
        "G3": "high",
        "G4": "high",
        "Low Grade": "low",
        "High Grade": "high",
    }
    gleason = (table.gleason_sum >= 8).map({True: "high", False: "low"})
    return table.grade.map(named).mask(table.gleason_sum.notna(), gleason)


def _score_items(table: pd.DataFrame) -> pd.DataFrame:
    """What GRANT and CAPRA-S take besides. The stage stands in for the findings that define it."""
    primary, total = table.gleason_primary, table.gleason_sum
    group = np.select(
        [total <= 6, (total == 7) & (primary <= 3), total == 7, total == 8, total > 8],
        range(1, 6),
        np.nan,
    )
    staged, words = (
        table.pt.where(table.cohort == "PRAD").dropna(),
        {True: "present", False: "absent"},
    )
    return pd.DataFrame(
        {
            "metastases": (table.pm.eq("M1") | table.cm.str.startswith("M1")).map(
                {True: "M1", False: "M0"}
            ),
            "psa": table.psa_preop,
            "grade_group": pd.Series(group, table.index),
            "margins": table.residual_tumor.map(
                {"R0": "negative", "R1": "positive", "R2": "positive"}
            ),
            "seminal_vesicle_invasion": staged.isin(["T3b", "T4"]).map(words),
            "extraprostatic_extension": (~staged.str.startswith("T2")).map(words),
        }
    )


def _mutations(folder: Path) -> pd.DataFrame:
    """MC3 lists non-silent somatic variants of whole exomes, so a listed patient has every gene."""
    variants = pd.read_csv(folder / "tcga_mutations_mc3.csv.gz")
    variants = variants[variants.cohort.isin(COHORTS)].drop_duplicates(["patient_id", "gene"])
    mutated = (
        variants[variants.gene.isin(_panel())]
        .assign(hit=1)
        .pivot(index="patient_id", columns="gene", values="hit")
    )
    return (
        mutated.reindex(variants.patient_id.unique()).fillna(0).astype("Int64").add_suffix("_mut")
    )


def _panel() -> tuple[str, ...]:
    panel = recipe.load("urofusion-x").inputs["mutations"].panel
    assert panel
    return panel.genes


def _expression(folder: Path) -> list[pd.DataFrame]:
    by_input: dict[str, list[pd.DataFrame]] = {}
    for file, name, scale in _EXPRESSION:
        values = pd.read_csv(folder / file, index_col="patient_id")
        values = values.add_suffix(f"_{name.replace('_', '')}")
        scales = pd.Series(scale, values.index, name=f"{name}_scale")
        by_input.setdefault(name, []).append(pd.concat([scales, values], axis=1))
    return [pd.concat(tables) for tables in by_input.values()]


def _bags(name: str, path: Path, folder: Path) -> pd.DataFrame:
    rows = pd.read_csv(path, index_col="patient_id").filter(regex=r"^f\d+$")
    folder.mkdir(exist_ok=True)
    files = {}
    for patient, own in rows.groupby(level=0):
        files[patient] = f"{folder.name}/{patient}-{name}.npy"
        np.save(folder.parent / files[patient], own.to_numpy(np.float32))
    return pd.DataFrame({name: files})
