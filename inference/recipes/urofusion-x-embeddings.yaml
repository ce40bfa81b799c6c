# Four-way fusion on TCGA, with images as other groups' embeddings. It is for `oncogate evaluate`
# only: those encoders are not at hand, and their terms forbid shipping what is fitted to them.
extends: urofusion-x
name: urofusion-x-embeddings
inputs:
  ct_scans: {label: CT embeddings, modality: imaging, size: 512, bag: true}
  slide_regions: {label: Slide embeddings, modality: pathology, size: 192, bag: true}
combinations: null
fusion:
  branches:
    imaging: {kind: bag, inputs: [ct_scans]}
    pathology: {kind: bag, inputs: [slide_regions]}
method: {repeats: 1}
network: {bag_size: 16}
ablations:
  attention MIL alone: {only: [pathology]}
  CLAM alone: {only: [pathology], pooling: clam}
  TransMIL alone: {only: [pathology], pooling: transmil}
