# paper/imagenette, reduced: an eighth of the width, 32 pixels and bf16, with a tenth of the training set held out.
seed_everything: 0
model:
  arch: vgg16
  arch_args: {width: 0.125}
  conv_activation: gcu
  dense_activation: relu
  optimizer: rmsprop
  lr: 1e-6
data:
  dataset: imagenette
  image_size: 32
  batch_size: 32
  augment: shift_flip
  val_fraction: 0.1
trainer:
  max_epochs: 25
  precision: bf16-mixed
