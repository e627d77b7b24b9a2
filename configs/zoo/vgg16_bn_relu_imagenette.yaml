# The recipe of the shipped vgg16_bn.relu_imagenette, the ReLU counterpart of vgg16_bn.gcu_imagenette.
seed_everything: 0
model:
  arch: vgg16_bn
  arch_args: {width: 0.1875}
  conv_activation: relu
  optimizer: muon
  lr: 0.004
  weight_decay: 0.1
  schedule: one_cycle
  label_smoothing: 0.1
data:
  dataset: imagenette
  image_size: 128
  batch_size: 128
  augment: resized_crop
trainer:
  max_epochs: 60
  precision: bf16-mixed
  limit_val_batches: 0  # `val` would be the test split, which is scored once, at the end
