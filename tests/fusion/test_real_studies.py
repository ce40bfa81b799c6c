"""The benchmark's path, with a small network: a real CT, MR and slide, from files to maps."""

import json
import subprocess
import sys

from tests.servers.process import ROOT

SMALL = """
extends: urofusion-x-full
fusion: {branches: {imaging: {volume: {size: 32, spacing_mm: 4}}}}
network:
  width: 8
  table_layers: 1
  swin: {feature_size: 4, depths: [1, 1], heads: [1, 2], window: 4}
  vit: {patch: 56, width: 8, depth: 1, heads: 1}
"""


def test_each_real_study_reaches_its_encoder_and_gets_its_map(shared, tmp_path):
    (tmp_path / "small.yaml").write_text(SMALL)
    command = [sys.executable, "-m", "benchmarks.urofusion", shared, tmp_path / "small.yaml"]
    found = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert {case: found[case]["maps"] for case in found if case != "networks_mb"} == {
        "kidney CT": ["saliency.dcm"],
        "prostate MR": ["saliency.dcm"],
        "slide": ["attention-1.dcm"],
        "kidney CT and slide": ["attention-1.dcm", "saliency.dcm"],
    }
    assert len(found["kidney CT and slide"]["modalities"]) == 4
