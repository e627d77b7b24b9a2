# ResNet-20 with GCU on CIFAR-10, on several GPUs: add --trainer.devices N, or launch with torchrun or srun.
seed_everything: 0
model:
  arch: resnet20
  conv_activation: gcu
  optimizer: sgd
  lr: 0.1
  weight_decay: 5e-4
  schedule: one_cycle
data:
  dataset: cifar10
  batch_size: 64  # per process
  augment: crop_flip
  val_fraction: 0.1
trainer:
  strategy: ddp
  sync_batchnorm: true
  gradient_clip_val: 1.0
  max_epochs: 30
