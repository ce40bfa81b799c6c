# All four branches at the paper's size, for a site's own cohort. It needs a GPU.
extends: urofusion-x
name: urofusion-x-full
title: UroFusion-X prognosis after surgery, from four modalities
description: >-
  Death after surgery for clear-cell kidney cancer or muscle-invasive bladder cancer, and
  progression after prostatectomy, from any of a scan, slides, genomics and clinical values.
licence: The site's own.
data: The site's own patients.
match: {Modality: [CT, MR, US, SM]}

inputs:
  slides: {label: Slides, modality: pathology, range: [1, 200], window: [0, 365]}
  rna: {unit: counts, range: [0, 1.0e+9]}
  log_rna: null

combinations: null
awaits: [pathology]
fusion:
  branches:
    imaging:
      kind: volume
      segments: true
      # The paper gives both 1 mm and 2 mm. At 2 mm, the cube holds a large kidney tumour.
      volume:
        spacing_mm: 2
        size: 96
        series:
          - {modality: CT}
          - {modality: MR, weighting: t2, around: lesion_or_centre}
          - {modality: US, around: lesion_or_centre}
    # It gives both 256 pixels at 40x and 224 pixels. Published encoders take 224 at 20x.
    pathology: {kind: slides, inputs: [slides], tiles: {microns: 0.5, size: 224}}
    genomics: {inputs: [mutations, rna]}
  heads:
    diagnosis: {label: Cancer type, classes: [KIRC, BLCA, PRAD]}
    grade: {label: Grade, classes: [low, high]}
  cancers:
    PRAD: {inputs: [rna]}

method: {repeats: 1}
network: null
limits: []
