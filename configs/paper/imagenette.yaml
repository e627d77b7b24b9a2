# The paper's Imagenette experiment (Table 4), with GCU in the convolution layers. Needs a GPU in practice.
# Inferred, not stated: no batch norm, the image size, the batch size and the augmentation.
seed_everything: 0
model:
  arch: vgg16
  conv_activation: gcu
  dense_activation: relu
  optimizer: rmsprop
  lr: 1e-6
data:
  dataset: imagenette
  image_size: 224
  batch_size: 32
  augment: shift_flip
trainer:
  max_epochs: 25
  precision: 32-true
