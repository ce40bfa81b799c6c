import subprocess
import sys
from types import SimpleNamespace

import pytest

from inference.repository import Repository
from tests.servers.process import ROOT


@pytest.fixture(scope="package")
def four_way(tmp_path_factory):
    """A model of four modalities, made by the commands that the manual gives."""
    folder = tmp_path_factory.mktemp("four-way")
    made, cohort, models = (folder / name for name in ("generated", "cohort", "models"))
    sources = [
        "--patients",
        made / "patients.csv",
        "--dicom",
        made / "dicom",
        "--fhir",
        made / "fhir",
    ]
    supplies = ["--pathways", made / "pathways.csv", "--work", folder / "work"]
    for arguments in (
        ["cohort", "generate", "--multimodal", "--patients", "300", "--out", made],
        ["cohort", "build", made / "recipe.yaml", *sources, "--out", cohort],
        ["train", made / "recipe.yaml", "--cohort", cohort, *supplies, "--out", models],
    ):
        subprocess.run([sys.executable, "-m", "gateway", *arguments], cwd=ROOT, check=True)
    model = Repository(models).get("four-way")
    return SimpleNamespace(generated=made, cohort=cohort, models=models, model=model)
