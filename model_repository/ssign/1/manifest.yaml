name: ssign
title: SSIGN score
description: Stage, size, grade and necrosis, after surgery for clear-cell renal cell carcinoma.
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
  assuming: The patient is assumed to be an adult
- input: histology
  statement: clear-cell tumours
  excludes: {papillary_rcc: the tumour is not known to be of the clear-cell type, chromophobe_rcc: the
      tumour is not known to be of the clear-cell type, other_rcc: the tumour is not known to be of the
      clear-cell type}
  conditional: {}
- input: pt
  statement: pT1 to pT3
  excludes: {T4: sources disagree on the points for pT4}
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
  histology:
    label: Histology
    modality: pathology
    values: [clear_cell_rcc, papillary_rcc, chromophobe_rcc, other_rcc]
    bag: false
    prefix: ''
    spellings: {}
    window: [0, 365]
    preoperative: false
    specimen: resection
    essential: false
  pathology_size:
    label: Tumour size in the specimen
    modality: pathology
    unit: mm
    range: [1.0, 400.0]
    values: []
    bag: false
    prefix: ''
    spellings: {}
    window: [0, 365]
    preoperative: false
    specimen: resection
    essential: false
  necrosis:
    label: Necrosis
    modality: pathology
    values: [absent, present]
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
  code: kidney-cancer-death
  label: death from kidney cancer
  origin: surgery
  months: [60]
  thresholds: {}
steps:
- kind: choose
  variable: stage
  inputs: [pt]
  codes: {T1: 0.0, T1a: 0.0, T1b: 0.0, T2: 1.0, T2a: 1.0, T2b: 1.0, T3: 2.0, T3a: 2.0, T3b: 2.0, T3c: 2.0}
  assuming: {}
- kind: choose
  variable: nodes
  inputs: [pn]
  codes: {NX: 0.0, N0: 0.0, N1: 2.0, N2: 2.0}
  assuming: {}
- kind: choose
  variable: metastases
  inputs: [metastases]
  codes: {M0: 0.0, M1: 4.0}
  assuming: {}
- kind: band
  variable: size
  inputs: [pathology_size]
  bounds: [50.0]
  values: [0.0, 2.0]
  closed: low
- kind: choose
  variable: grade
  inputs: [grade]
  codes: {G1: 0.0, G2: 0.0, G3: 1.0, G4: 3.0}
  assuming: {}
- kind: choose
  variable: necrosis
  inputs: [necrosis]
  codes: {absent: 0.0, present: 2.0}
  assuming: {}
- kind: tally
  network: ssign
  scores:
  - outcome: kidney-cancer-death
    label: death from kidney cancer
    origin: surgery
    variables: [stage, nodes, metastases, size, grade, necrosis]
    strata:
    - least: 0
      risks: {}
limits: [It gives points only. Reproductions disagree on the paper's survival table and on risk groups.,
  It was made with the 1997 TNM edition and Fuhrman grade., 'The items were checked against reproductions
    of the score, not against its first paper.']
columns: {}
schema_version: 1
version: 1
networks:
  ssign:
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
  data: Frank et al., J Urol 2002;168:2395, on 1,801 patients after radical nephrectomy.
  method: The published points, added up. A patient who lacks an item is not scored.
  generated: false
  profile: {}
performance:
  method: Not measured here. `oncogate evaluate` measures it on a site's cohort.
  figures: {}
