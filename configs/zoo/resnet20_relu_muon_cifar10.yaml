# The recipe of the shipped resnet20.relu_muon_cifar10.
seed_everything: 0
model:
  arch: resnet20
  conv_activation: relu
  optimizer: muon
  lr: 0.01
  weight_decay: 0.18  # 0.4 in the tries of 4 epochs, times √(4 ÷ 20)
  schedule: one_cycle
  label_smoothing: 0.1
data:
  dataset: cifar10
  batch_size: 128
  augment: crop_flip
trainer:
  max_epochs: 20
  limit_val_batches: 0  # `val` would be the test split, which is scored once, at the end
