name: lung-nodule
title: Lung nodule size
description: Segments the nodule at a reader's mark on a chest CT, and gives its volume and long axis.
  It finds no nodule by itself, and says nothing about malignancy.
licence: Apache-2.0. Trained on LIDC-IDRI (Armato et al., Med Phys 2011;38:915, doi:10.7937/K9/TCIA.2015.LO9QL9SX;
  CC BY 3.0), as cropped by the Computer Vision Center, Universitat Autònoma de Barcelona. The National
  Cancer Institute and the Foundation for the National Institutes of Health made that database possible.
anchor: {kind: study, organ: lung}
population:
- input: age
  statement: adults
  at_least: 18.0
  excludes: {}
  conditional: {}
  assuming: The patient is assumed to be an adult
inputs:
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
combinations:
- [imaging]
awaits: []
steps:
- kind: segment
  network: lung-nodule
  patch:
    shape: [24, 32, 32]
    spacing_mm: [1.0, 0.75, 0.75]
    window_hu: [-1000.0, 400.0]
    threshold: 0.4
    zooms: [1.0, 1.6, 2.5]
    crowded: 0.85
    snap_mm: 3.0
    max_shift_mm: 20.0
  max_slice_spacing_mm: 2.5
  min_air_share: 0.15
  otherwise: 'awaiting a reader''s mark: an SR point or line labelled as a lung nodule. The model finds
    no nodule by itself'
limits: [It does not check that the mark is on a nodule. A mark on a vessel usually gives a mask of a
    few millimetres. A mass with almost no aerated lung around it is not measured., 'The test nodules
    are real, but the lung above and below them is synthesised as in training, so the figures may be optimistic.
    One whole CT was measured.', 'The training outlines are generous. On that CT, the volume is 34% above
    that of the readers'' consensus, which leaves out the drawn line itself. Do not compare volumes with
    another tool''s.', 'It does worst on large ground-glass nodules, noisy scans, and nodules with several
    lobes.', Nodules over 32 mm were not in the data.]
columns: {}
schema_version: 1
version: 1
networks:
  lung-nodule:
    sha256: 04f90bddf733c9e40b35c4f7bf84ccf330bdfb04f73263bf399bf9a860765f92
    max_batch: 16
    inputs:
    - name: patch
      shape: [2, 24, 32, 32]
      type: FP32
    outputs:
    - name: probability
      shape: [1, 24, 32, 32]
      type: FP32
training:
  data: Crops of LIDC-IDRI nodules with their readers' outlines, split by patient into training, validation
    and test sets. LIDC-IDRI-0001, the whole CT in the tests, is in none of them.
  method: A 3D U-Net of 0.63 million parameters sees a 24 mm cube around the mark, and averages four mirrored
    views. The cube follows the nodule's middle, and widens to 38 or 60 mm until it fits. The crops end
    where their nodules do, so each was continued with its own nodule-free lung and a partial-volume fade,
    and thin-slice crops were turned in 3D. Marks in empty lung were trained to give nothing. The threshold
    was chosen on the validation patients.
  generated: false
  profile: {Patients: 304.0, Nodules: 547.0, Diameter mm min: 3.25, Diameter mm median: 6.68, Diameter mm max: 32.27,
    Slice spacing mm min: 0.45, Slice spacing mm median: 1.25, Slice spacing mm max: 2.5, Pixel spacing mm min: 0.46,
    Pixel spacing mm median: 0.7, Pixel spacing mm max: 0.98}
performance:
  method: On the test patients, scored once, through the code that serves. Each nodule gets three marks
    drawn at random inside it, and a miss counts as Dice 0. Low and high bound a 95% interval, bootstrapped
    by patient.
  figures: {Patients: 65.0, Nodules: 132.0, Dice mean: 0.812, Dice mean low: 0.78, Dice mean high: 0.838,
    Dice median: 0.854, Dice median low: 0.832, Dice median high: 0.866, Nodules under 6 mm: 61.0, Dice mean under 6 mm: 0.816,
    Nodules 6 to 10 mm: 45.0, Dice mean 6 to 10 mm: 0.843, Nodules 10 to 20 mm: 21.0, Dice mean 10 to 20 mm: 0.727,
    Nodules from 20 mm: 5.0, Dice mean from 20 mm: 0.861, Volume error percent median: -1.653, Volume error percent median absolute: 11.451,
    Volume error percent p90 absolute: 40.505, Diameter error mm median: -0.78, Diameter error mm median absolute: 0.881,
    Diameter error mm p90 absolute: 3.487, Real empty end slices left empty share: 0.793, Dice mean bare crop: 0.797,
    Missed share: 0.023, Cut off share: 0.0, Stray marks left empty share: 0.977, Onnx max difference: 0.0,
    Validation dice mean: 0.808}
