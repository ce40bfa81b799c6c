# The paper's baselines and ablations, for `oncogate evaluate`, on the same folds as the model.
extends: urofusion-x
method: {repeats: 1}
ablations:
  gated product of Gaussians: {}
  Algorithm 1 as published: {fusion: published}
  ungated product of experts: {fusion: ungated}
  concatenation: {fusion: concatenation}
  attention fusion: {fusion: attention}
  no co-attention: {co_attention: false}
  no modality dropout: {modality_dropout: 0}
  no alignment loss: {weights: {alignment: 0}}
  no pretraining: {pretraining_epochs: 0}
  survival only: {weights: {heads: 0}}
  DeepHit: {survival: deephit}
  GradNorm: {balance: gradnorm}
  GradNorm as published: {balance: gradnorm_published}
  TabTransformer alone: {only: [clinical]}
  pathway graph alone: {only: [genomics]}
  GraphSAGE alone: {only: [genomics], graph: sage}
