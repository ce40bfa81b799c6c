name: eortc
title: EORTC 2006 bladder risk tables
description: Recurrence and progression of Ta or T1 bladder cancer, after transurethral resection.
licence: The score is its authors'. This manifest is under Apache-2.0.
anchor: {kind: episode, organ: bladder}
population:
- input: tumour
  statement: a urothelial bladder cancer
  excludes: {none: the record shows no tumour, suspected: the tumour is not known to be malignant, benign: the
      tumour is benign, other_cancer: the tumour is of another kind}
  conditional: {}
  unknown: malignant
  assuming: The tumour is taken to be a urothelial bladder cancer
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
- input: pt
  statement: Ta and T1 tumours
  excludes: {Tis: carcinoma in situ alone is not scored, T2: the tumour invades muscle, T2a: the tumour
      invades muscle, T2b: the tumour invades muscle, T3: the tumour invades muscle, T3a: the tumour invades
      muscle, T3b: the tumour invades muscle, T4: the tumour invades muscle, T4a: the tumour invades muscle,
    T4b: the tumour invades muscle}
  conditional: {}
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
    values: [TX, Ta, Tis, T1, T2, T2a, T2b, T3, T3a, T3b, T4, T4a, T4b]
    bag: false
    prefix: p
    spellings: {}
    window: [0, 90]
    preoperative: false
    specimen: resection
    essential: false
  grade:
    label: WHO 1973 grade
    modality: pathology
    values: [G1, G2, G3, low, high]
    bag: false
    prefix: ''
    spellings: {}
    window: [0, 90]
    preoperative: false
    specimen: resection
    essential: false
  carcinoma_in_situ:
    label: Concurrent carcinoma in situ
    modality: pathology
    values: [absent, present]
    bag: false
    prefix: ''
    spellings: {}
    window: [0, 90]
    preoperative: false
    specimen: resection
    essential: false
  tumour_count:
    label: Number of tumours
    modality: clinical
    unit: '1'
    range: [1.0, 200.0]
    values: []
    bag: false
    prefix: ''
    spellings: {}
    window: [-90, 90]
    preoperative: false
    specimen: resection
    essential: false
  tumour_size:
    label: Largest diameter
    modality: clinical
    unit: mm
    range: [1.0, 300.0]
    values: []
    bag: false
    prefix: ''
    spellings: {}
    window: [-90, 90]
    preoperative: false
    specimen: resection
    essential: false
  recurrence_rate:
    label: Earlier recurrences a year
    modality: clinical
    unit: /a
    range: [0.0, 20.0]
    values: []
    bag: false
    prefix: ''
    spellings: {}
    window: [-90, 90]
    preoperative: false
    specimen: resection
    essential: false
combinations:
- [pathology, clinical]
awaits: [pathology]
outcome:
  code: bladder-cancer-progression
  label: progression to muscle invasion
  origin: resection
  months: [12, 60]
  thresholds: {}
steps:
- kind: band
  variable: count_r
  inputs: [tumour_count]
  bounds: [1.0, 7.0]
  values: [0.0, 3.0, 6.0]
  closed: high
- kind: band
  variable: count_p
  inputs: [tumour_count]
  bounds: [1.0]
  values: [0.0, 3.0]
  closed: high
- kind: band
  variable: size
  inputs: [tumour_size]
  bounds: [30.0]
  values: [0.0, 3.0]
  closed: low
- kind: band
  variable: history_r
  inputs: [recurrence_rate]
  bounds: [0.0, 1.0]
  values: [0.0, 2.0, 4.0]
  closed: high
- kind: band
  variable: history_p
  inputs: [recurrence_rate]
  bounds: [0.0]
  values: [0.0, 2.0]
  closed: high
- kind: choose
  variable: stage_r
  inputs: [pt]
  codes: {Ta: 0.0, T1: 1.0}
  assuming: {}
- kind: choose
  variable: stage_p
  inputs: [pt]
  codes: {Ta: 0.0, T1: 4.0}
  assuming: {}
- kind: choose
  variable: cis_r
  inputs: [carcinoma_in_situ]
  codes: {absent: 0.0, present: 1.0}
  assuming: {}
- kind: choose
  variable: cis_p
  inputs: [carcinoma_in_situ]
  codes: {absent: 0.0, present: 6.0}
  assuming: {}
- kind: choose
  variable: grade_r
  inputs: [grade]
  codes: {G1: 0.0, G2: 1.0, G3: 2.0}
  assuming: {}
- kind: choose
  variable: grade_p
  inputs: [grade]
  codes: {G1: 0.0, G2: 0.0, G3: 5.0}
  assuming: {}
- kind: tally
  network: eortc
  scores:
  - outcome: bladder-cancer-recurrence
    label: recurrence
    origin: resection
    variables: [count_r, size, history_r, stage_r, cis_r, grade_r]
    strata:
    - least: 0
      group: low
      risks: {'12': 0.15, '60': 0.31}
    - least: 1
      group: moderate
      risks: {'12': 0.24, '60': 0.46}
    - least: 5
      group: moderate
      risks: {'12': 0.38, '60': 0.62}
    - least: 10
      group: high
      risks: {'12': 0.61, '60': 0.78}
  - outcome: bladder-cancer-progression
    label: progression to muscle invasion
    origin: resection
    variables: [count_p, size, history_p, stage_p, cis_p, grade_p]
    strata:
    - least: 0
      group: low
      risks: {'12': 0.002, '60': 0.008}
    - least: 2
      group: moderate
      risks: {'12': 0.01, '60': 0.06}
    - least: 7
      group: high
      risks: {'12': 0.05, '60': 0.17}
    - least: 14
      group: high
      risks: {'12': 0.17, '60': 0.45}
limits: [Most of those patients had intravesical chemotherapy. The risks may be too high under BCG., It
    needs the WHO 1973 grade; low and high grade are not converted., 'No standard code holds the number
    of tumours or the recurrence rate, which is 0 for a first tumour. Give them local codes, or supply
    them.', A route scores only the first resection on record. Score later ones with `oncogate predict`.]
columns: {}
schema_version: 1
version: 1
networks:
  eortc:
    sha256: 4f1fb4bffa13ab6916ce8678bbc81fc5bd3e7c4d3f148a393d9d072325f6cba2
    max_batch: 4096
    inputs:
    - name: variables
      shape: [11]
      type: FP32
    outputs:
    - name: points
      shape: [2]
      type: FP32
training:
  data: Sylvester et al., Eur Urol 2006;49:466, on 2,596 patients of seven trials. The risks agree between
    two independent reproductions, and their extremes with the paper's abstract.
  method: The published points, added up. A patient who lacks an item is not scored.
  generated: false
  profile: {}
performance:
  method: Not measured here. `oncogate evaluate` measures it on a site's cohort.
  figures: {}
