name: capra-s
title: CAPRA-S score
description: Preoperative PSA and the specimen's findings, after radical prostatectomy.
licence: The score is its authors'. This manifest is under Apache-2.0.
anchor: {kind: episode, organ: prostate, treatment: radical}
population:
- input: tumour
  statement: a prostate cancer
  excludes: {none: the record shows no tumour, suspected: the tumour is not known to be malignant, benign: the
      tumour is benign, other_cancer: the tumour is of another kind}
  conditional: {}
  unknown: malignant
  assuming: The tumour is taken to be a prostate cancer
- input: age
  statement: adults
  at_least: 18.0
  excludes: {}
  conditional: {}
  assuming: The patient is assumed to be an adult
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
  psa:
    label: PSA before surgery
    modality: clinical
    unit: ng/mL
    range: [0.0, 5000.0]
    values: []
    bag: false
    prefix: ''
    spellings: {}
    window: [-180, 365]
    preoperative: true
    specimen: resection
    essential: false
  grade_group:
    label: Grade group
    modality: pathology
    unit: '1'
    range: [1.0, 5.0]
    values: []
    bag: false
    prefix: ''
    spellings: {}
    window: [0, 365]
    preoperative: false
    specimen: resection
    essential: false
  margins:
    label: Surgical margin
    modality: pathology
    values: [negative, positive]
    bag: false
    prefix: ''
    spellings: {}
    window: [0, 365]
    preoperative: false
    specimen: resection
    essential: false
  seminal_vesicle_invasion:
    label: Seminal vesicle invasion
    modality: pathology
    values: [absent, present]
    bag: false
    prefix: ''
    spellings: {}
    window: [0, 365]
    preoperative: false
    specimen: resection
    essential: false
  extraprostatic_extension:
    label: Extracapsular extension
    modality: pathology
    values: [absent, present]
    bag: false
    prefix: ''
    spellings: {}
    window: [0, 365]
    preoperative: false
    specimen: resection
    essential: false
  pn:
    label: Pathological N stage
    modality: pathology
    values: [NX, N0, N1]
    bag: false
    prefix: p
    spellings: {}
    window: [0, 365]
    preoperative: false
    specimen: resection
    essential: false
combinations:
- [pathology, clinical]
awaits: [pathology]
outcome:
  code: prostate-cancer-recurrence
  label: recurrence
  origin: surgery
  months: [60]
  thresholds: {}
steps:
- kind: band
  variable: psa
  inputs: [psa]
  bounds: [6.0, 10.0, 20.0]
  values: [0.0, 1.0, 2.0, 3.0]
  closed: high
- kind: band
  variable: gleason
  inputs: [grade_group]
  bounds: [1.0, 2.0, 3.0]
  values: [0.0, 1.0, 2.0, 3.0]
  closed: high
- kind: choose
  variable: margin
  inputs: [margins]
  codes: {negative: 0.0, positive: 2.0}
  assuming: {}
  pick: first
- kind: choose
  variable: vesicles
  inputs: [seminal_vesicle_invasion]
  codes: {absent: 0.0, present: 2.0}
  assuming: {}
  pick: first
- kind: choose
  variable: extension
  inputs: [extraprostatic_extension]
  codes: {absent: 0.0, present: 1.0}
  assuming: {}
  pick: first
- kind: choose
  variable: nodes
  inputs: [pn]
  codes: {N0: 0.0, N1: 1.0}
  assuming: {}
  pick: first
- kind: tally
  network: capra-s
  scores:
  - outcome: prostate-cancer-recurrence
    label: recurrence
    origin: surgery
    variables: [psa, gleason, margin, vesicles, extension, nodes]
    strata:
    - least: 0
      group: low
      risks: {}
    - least: 3
      group: moderate
      risks: {}
    - least: 6
      group: high
      risks: {}
limits: [It gives points and a group only. Reproductions disagree on the paper's outcome table., A man
    whose nodes were not sampled is not scored., 'The items were checked against reproductions of the
    score, not against its first paper.']
columns: {}
schema_version: 1
version: 1
networks:
  capra-s:
    sha256: cbaae703998cccf226b7f531b51c6557831d4ea7b53b194c237267364ed3bde3
    max_batch: 4096
    inputs:
    - name: variables
      shape: [6]
      type: FP32
    outputs:
    - name: points
      shape: [1]
      type: FP32
training:
  data: Cooperberg, Hilton and Carroll, Cancer 2011;117:5039, on 3,837 men in CaPSURE.
  method: The published points, added up. A patient who lacks an item is not scored.
  generated: false
  profile: {}
performance:
  method: Not measured here. `oncogate evaluate` measures it on a site's cohort.
  figures: {}
