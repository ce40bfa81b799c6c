name: grant
title: GRANT score
description: Grade, age, nodes and tumour stage, after surgery for renal cell carcinoma.
licence: The score is its authors'. This manifest is under Apache-2.0.
anchor: {kind: episode, organ: kidney}
population:
- input: tumour
  statement: a renal cell carcinoma
  excludes: {none: the record shows no tumour, suspected: the tumour is not known to be malignant, benign: the
      tumour is benign, other_cancer: the tumour is of another kind}
  conditional: {}
  unknown: malignant
  assuming: The tumour is taken to be a renal cell carcinoma
- input: age
  statement: adults
  at_least: 18.0
  excludes: {}
  conditional: {}
- input: metastases
  statement: no distant metastases
  excludes: {M1: the patient has distant metastases}
  conditional: {}
  unknown: M0
  assuming: The M stage is unknown; no distant metastases (M0) are assumed
inputs:
  tumour:
    label: Tumour
    modality: clinical
    values: [malignant, suspected, benign, other_cancer, none]
    bag: false
    prefix: ''
    spellings: {}
    preoperative: false
    specimen: resection
    essential: false
  age:
    label: Age
    modality: clinical
    unit: a
    range: [0.0, 115.0]
    values: []
    bag: false
    prefix: ''
    spellings: {}
    preoperative: false
    specimen: resection
    essential: false
  metastases:
    label: Distant metastases
    modality: clinical
    values: [M0, M1]
    bag: false
    prefix: ''
    spellings: {}
    window: [-180, 365]
    preoperative: false
    specimen: resection
    essential: false
  pt:
    label: Pathological T stage
    modality: pathology
    values: [TX, T1, T1a, T1b, T2, T2a, T2b, T3, T3a, T3b, T3c, T4]
    bag: false
    prefix: p
    spellings: {}
    window: [0, 365]
    preoperative: false
    specimen: resection
    essential: false
  pn:
    label: Pathological N stage
    modality: pathology
    values: [NX, N0, N1, N2]
    bag: false
    prefix: p
    spellings: {}
    window: [0, 365]
    preoperative: false
    specimen: resection
    essential: false
  grade:
    label: Nuclear grade
    modality: pathology
    values: [G1, G2, G3, G4]
    bag: false
    prefix: ''
    spellings: {}
    window: [0, 365]
    preoperative: false
    specimen: resection
    essential: false
combinations:
- [pathology, clinical]
awaits: [pathology]
outcome:
  code: death
  label: death from any cause
  origin: surgery
  months: [60]
  thresholds: {}
steps:
- kind: choose
  variable: grade
  inputs: [grade]
  codes: {G1: 0.0, G2: 0.0, G3: 1.0, G4: 1.0}
  assuming: {}
- kind: band
  variable: age
  inputs: [age]
  bounds: [60.0]
  values: [0.0, 1.0]
  closed: high
- kind: choose
  variable: nodes
  inputs: [pn]
  codes: {NX: 0.0, N0: 0.0, N1: 1.0, N2: 1.0}
  assuming: {}
- kind: choose
  variable: stage
  inputs: [pt]
  codes: {T1: 0.0, T1a: 0.0, T1b: 0.0, T2: 0.0, T2a: 0.0, T2b: 0.0, T3a: 0.0, T3b: 1.0, T3c: 1.0, T4: 1.0}
  assuming: {}
- kind: tally
  network: grant
  scores:
  - outcome: death
    label: death from any cause
    origin: surgery
    variables: [grade, age, nodes, stage]
    strata:
    - least: 0
      group: low
      risks: {'60': 0.06}
    - least: 1
      group: low
      risks: {'60': 0.14}
    - least: 2
      group: high
      risks: {'60': 0.24}
    - least: 3
      group: high
      risks: {'60': 0.54}
    - least: 4
      group: high
      risks: {'60': 0.84}
limits: [The score's favourable and unfavourable groups are given as low and high., It was made with Fuhrman
    grade; WHO/ISUP grade is taken in its place. A pT3 with no letter is not scored., 'The items were
    checked against reproductions of the score, not against its first paper.']
columns: {}
schema_version: 1
version: 1
networks:
  grant:
    sha256: 212356de32ad073a15f74baefd3d153597768d4b6b27bd9284ce6363f391401f
    max_batch: 4096
    inputs:
    - name: variables
      shape: [4]
      type: FP32
    outputs:
    - name: points
      shape: [1]
      type: FP32
training:
  data: 'The risks are from the abstract of the validation on 73,217 SEER patients with clear-cell or
    papillary tumours: Buti et al., Sci Rep 2019;9:13218.'
  method: The published points, added up. A patient who lacks an item is not scored.
  generated: false
  profile: {}
performance:
  method: Not measured here. `oncogate evaluate` measures it on a site's cohort.
  figures: {}
