# The compact CNN with GCU on scikit-learn's digits. Needs no network.
seed_everything: 0
model:
  arch: compact_cnn
  conv_activation: gcu
  optimizer: adamw
  lr: 2e-3
  schedule: one_cycle
data:
  dataset: digits
  batch_size: 32
  val_fraction: 0.15
trainer:
  max_epochs: 10
