name: capra-s
title: CAPRA-S score
description: Preoperative PSA and the specimen's findings, after radical prostatectomy.
licence: The score is its authors'. This manifest is under Apache-2.0.
anchor: {kind: episode, organ: prostate, treatment: radical}
population:
  - input: tumour
    statement: a prostate cancer
    excludes:
      none: the record shows no tumour
      suspected: the tumour is not known to be malignant
      benign: the tumour is benign
      other_cancer: the tumour is of another kind
    unknown: malignant
    assuming: The tumour is taken to be a prostate cancer
  - {input: age, statement: adults, at_least: 18, assuming: The patient is assumed to be an adult}
  - input: metastases
    statement: no distant metastases
    excludes: {M1: the patient has distant metastases}
    unknown: M0
    assuming: The M stage is unknown; no distant metastases (M0) are assumed
inputs:
  tumour:
    {label: Tumour, modality: clinical, values: [malignant, suspected, benign, other_cancer, none]}
  age: {label: Age, modality: clinical, unit: a, range: [0, 115]}
  metastases: {label: Distant metastases, modality: clinical, values: [M0, M1], window: [-180, 365]}
  psa:
    label: PSA before surgery
    modality: clinical
    unit: ng/mL
    range: [0, 5000]
    window: [-180, 365]
    preoperative: true
  grade_group:
    label: Grade group
    unit: "1"
    range: [1, 5]
    <<: &specimen {modality: pathology, window: [0, 365]}
  margins: {label: Surgical margin, values: [negative, positive], <<: *specimen}
  seminal_vesicle_invasion: {label: Seminal vesicle invasion, values: [absent, present], <<: *specimen}
  extraprostatic_extension: {label: Extracapsular extension, values: [absent, present], <<: *specimen}
  pn: {label: Pathological N stage, prefix: p, values: [NX, N0, N1], <<: *specimen}
combinations: [[pathology, clinical]]
awaits: [pathology]
outcome: {code: prostate-cancer-recurrence, label: recurrence, origin: surgery, months: [60]}
steps:
  - {kind: band, variable: psa, inputs: [psa], bounds: [6, 10, 20], values: [0, 1, 2, 3]}
  # Groups 1, 2, 3 and 4 to 5 are Gleason 6 or less, 3+4, 4+3 and 8 to 10.
  - {kind: band, variable: gleason, inputs: [grade_group], bounds: [1, 2, 3], values: [0, 1, 2, 3]}
  - {kind: choose, variable: margin, inputs: [margins], codes: {negative: 0, positive: 2}}
  - {kind: choose, variable: vesicles, inputs: [seminal_vesicle_invasion], codes: {absent: 0, present: 2}}
  - {kind: choose, variable: extension, inputs: [extraprostatic_extension], codes: {absent: 0, present: 1}}
  - {kind: choose, variable: nodes, inputs: [pn], codes: {N0: 0, N1: 1}}
  - kind: tally
    scores:
      - outcome: prostate-cancer-recurrence
        label: recurrence
        origin: surgery
        variables: [psa, gleason, margin, vesicles, extension, nodes]
        strata: [{least: 0, group: low}, {least: 3, group: moderate}, {least: 6, group: high}]
training:
  data: >-
    Cooperberg, Hilton and Carroll, Cancer 2011;117:5039, on 3,837 men in CaPSURE.
  method: The published points, added up. A patient who lacks an item is not scored.
performance: {method: Not measured here. `oncogate evaluate` measures it on a site's cohort.}
limits:
  - >-
    It gives points and a group only. Reproductions disagree on the paper's outcome table.
  - >-
    A man whose nodes were not sampled is not scored.
  - >-
    The items were checked against reproductions of the score, not against its first paper.
