# The recipe of the shipped resnet20.relu_cifar10.
seed_everything: 0
model:
  arch: resnet20
  conv_activation: relu
  optimizer: sgd
  lr: 0.4
  weight_decay: 5e-4
  schedule: one_cycle
data:
  dataset: cifar10
  batch_size: 128
  augment: crop_flip
trainer:
  max_epochs: 30
  limit_val_batches: 0  # `val` would be the test split, which is scored once, at the end
