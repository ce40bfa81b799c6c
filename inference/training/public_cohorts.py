"""Turns public tables into cohort tables, whose columns are the shipped recipes' inputs."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd

from inference.errors import ModelError
from inference.training import tcga_urology


def convert(name: str, path: Path, bags: Path | None = None) -> str:
    """With `bags`, embeddings are written into that folder, which must be beside the new table."""
    readers: dict[str, Callable[[Path], pd.DataFrame]] = {
        "tcga-kidney": _tcga_kidney,
        "kits23": _kits23,
        "tcga-urology": partial(tcga_urology.read, bags=bags),
    }
    try:
        return readers[name](path).to_csv(index=False)
    except FileNotFoundError as error:
        raise ModelError(f"{name} also needs {error.filename}") from None
    except (AttributeError, KeyError, ValueError) as error:
        raise ModelError(f"{path} is not the table of {name}: {error}") from None


def _tcga_kidney(path: Path) -> pd.DataFrame:
    """The event is death from the cancer."""
    table = pd.read_csv(path)
    table = table[table.cohort.isin(["KIRC", "KIRP", "KICH"]) & (table.redacted == 0)]
    table = table[table.dss_event.notna() & (table.dss_days > 0)]
    # Stage IV also covers pT4 without metastases, so it counts only where M is not recorded.
    stated_m0 = (table.pm == "M0") | (table.cm == "M0")
    metastatic = (table.pm == "M1") | (table.cm == "M1") | ((table.stage == "IV") & ~stated_m0)
    exclusion = pd.Series("none", table.index)
    exclusion[table.laterality == "Bilateral"] = "bilateral"
    exclusion[table.neoadjuvant.str.startswith("Yes")] = "neoadjuvant"
    histologies = {"KIRC": "clear_cell_rcc", "KIRP": "papillary_rcc", "KICH": "chromophobe_rcc"}
    return pd.DataFrame(
        {
            "patient_id": table.patient_id,
            "event": table.dss_event.astype(int),
            "days": table.dss_days,
            "centre": table.site_name,
            "year": table.dx_year.astype("Int64"),
            "group_histology": table.cohort.map(histologies),
            "tumour": "malignant",
            "histology": table.cohort.map(histologies),
            "metastases": metastatic.map({True: "M1", False: "M0"}),
            "kidney_exclusion": exclusion,
            "haemoglobin": table.hemoglobin_cat,
            "platelets": table.platelet_cat,
            "grade": table.grade.where(table.grade.isin(["G1", "G2", "G3", "G4"])),
            "ecog": table.ecog.where(table.performance_timing == "Pre-Operative"),
            **table[["age", "sex", "pt", "pn", "cn", "bmi"]],
        }
    )


def _kits23(path: Path) -> pd.DataFrame:
    """The event is death from any cause."""
    table = pd.read_csv(
        path, dtype={"pathology_m_stage": str, "malignant": str, "tumor_necrosis": str}
    )
    table = table[
        (table.malignant == "True") & (table.os_days > 0) & table.radiographic_size.notna()
    ]
    table = table[table.pathology_t_stage.notna() & (table.pathology_t_stage != "na")]
    size = (table.radiographic_size * 10).round(1)
    # A blank eGFR that has a date usually means 90 or more.
    capped = (
        table.last_preop_egfr_value.isna() & table.last_preop_egfr_days_before_nephrectomy.notna()
    )
    return pd.DataFrame(
        {
            "patient_id": table.case_id,
            "event": table.os_event,
            "days": table.os_days,
            "tumour": "malignant",
            "age": table.age_at_nephrectomy,
            "sex": table.gender.where(table.gender.isin(["female", "male"])),
            "metastases": (table.pathology_m_stage == "1").map({True: "M1", False: "M0"}),
            "imaging_size": size,
            "tumour_size": size,
            "bmi": table.bmi,
            "egfr": table.last_preop_egfr_value.mask(capped, 90),
            "pt": "T" + table.pathology_t_stage,
            "pn": table.pathology_n_stage.map({"0": "N0", "1": "N1", "x": "NX"}),
            "grade": table.tumor_isup_grade.map({n: f"G{n}" for n in "1234"}),
        }
    )
