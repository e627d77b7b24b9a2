# The paper's CIFAR-10 experiment (Table 2), with GCU in the convolution layers.
# Inferred from Keras's cifar10_cnn example, not stated: the layers, the batch size and the augmentation.
seed_everything: 0
model:
  arch: compact_cnn
  conv_activation: gcu
  dense_activation: relu
  optimizer: rmsprop
  lr: 1e-4
  lr_decay: 1e-6
data:
  dataset: cifar10
  batch_size: 32
  augment: shift_flip
trainer:
  max_epochs: 25
  precision: 32-true
