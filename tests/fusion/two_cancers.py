"""A generated table of two cancers, in which the truth is known, and its recipe."""

import copy
import csv

import numpy as np

from inference import recipe as recipes

GENES = [f"G{number}" for number in range(12)]
PATHWAYS = {"planted": frozenset(GENES[:4]), "idle": frozenset(GENES[4:])}
DEATH = {"code": "death", "label": "death", "origin": "surgery", "months": [12, 24]}
NUMBERS = ("age", "stage", "grade", "marker")
RECIPE = {
    **dict.fromkeys(("name", "title", "description", "licence", "data"), "two"),
    "anchor": {"kind": "episode", "organ": ["kidney", "bladder"]},
    "inputs": {
        "cancer": {"label": "Cancer", "modality": "clinical", "values": ["kidney", "bladder"]},
        "rna": {
            "label": "RNA",
            "modality": "genomics",
            "feature": "expression",
            "unit": "counts",
            "panel": {"suffix": "rna"},
        },
        "regions": {"label": "Regions", "modality": "pathology", "size": 3, "bag": True},
        **{name: {"label": name, "modality": "clinical", "range": [-9, 9]} for name in NUMBERS},
    },
    "outcome": DEATH,
    "steps": [{"kind": "choose", "variable": name, "inputs": [name]} for name in NUMBERS[:3]],
    "fusion": {
        "by": "cancer",
        "branches": {
            "pathology": {"kind": "bag", "inputs": ["regions"]},
            "genomics": {"kind": "pathways", "inputs": ["rna"]},
            "clinical": {"kind": "table"},
        },
        "heads": {
            "diagnosis": {"label": "Cancer", "classes": ["kidney", "bladder"]},
            "grade": {"label": "Grade", "classes": ["low", "high"]},
            "subtype": {"label": "Subtype", "classes": ["rare", "common"], "loss": "focal"},
        },
        "cancers": {
            "kidney": {
                "organ": "kidney",
                "outcome": DEATH,
                "causes": {"cancer": "cancer", "other": "other"},
            },
            "bladder": {
                "organ": "bladder",
                "outcome": DEATH,
                "steps": [{"kind": "choose", "variable": "marker", "inputs": ["marker"]}],
            },
        },
    },
    "method": {"folds": 2},
    "network": {
        "width": 16,
        "gene_width": 4,
        "table_layers": 1,
        "fusion": "gaussian",
        "pretraining_epochs": 1,
        "epochs": 25,
        "weights": {"deephit": 2},
        "batch_size": 64,
        "learning_rate": 0.01,
        "ema": 0.8,
        "folds": 2,
        "members": 2,
    },
}


def write_cohort(path, count, seed):
    """Stage and one pathway raise the cancer's hazard, and age that of other deaths.

    Grade, the marker and the regions are noise. Those with no RNA die three times as fast.
    """
    random, rows = np.random.default_rng(seed), []
    for number in range(count):
        age, stage, marker, activity = random.normal(size=4).clip(-3, 3)
        grade, sequenced, cancer = (
            random.integers(2),
            random.random() < 0.6,
            ("kidney", "bladder")[number % 2],
        )
        scale = 1500 / (1 if sequenced else 3)
        times = [
            random.exponential(scale / np.exp(z)) for z in (stage + 0.7 * activity, 1.3 * age - 0.7)
        ]
        days = min(*times, random.uniform(600, 2000))
        np.save(
            path.with_name(f"{seed}-{number}.npy"), random.normal(size=(random.integers(1, 5), 3))
        )
        means = (
            300
            * random.uniform(0.5, 2)
            * np.exp(0.6 * activity * (np.arange(12) < 4) + random.normal(0, 0.1, 12))
        )
        rna = dict(zip([f"{gene}_rna" for gene in GENES], random.poisson(means), strict=True)) | {
            "rna_scale": "counts"
        }
        rows.append(
            {
                "patient_id": f"P{number}",
                "cancer": cancer,
                "event": int(days in times),
                "days": round(days, 1),
            }
            | {
                "age": round(age, 4),
                "stage": round(stage, 4),
                "grade": grade,
                "regions": f"{seed}-{number}.npy",
            }
            | {"marker": round(marker, 4) if cancer == "bladder" else ""}
            | {
                "label_cause": ("cancer", "other")[np.argmin(times)],
                "label_grade": ("low", "high")[grade],
            }
            | {"label_subtype": "rare" if activity + 0.5 * random.normal() > 1 else "common"}
            | (rna if sequenced else dict.fromkeys(rna, ""))
        )
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def recipe_with(**changes):
    return recipes.Recipe.model_validate(recipes._merged(copy.deepcopy(RECIPE), changes))
