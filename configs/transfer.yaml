# Fine-tune a pretrained timm backbone, with matched GCU, on your own images: add --data.root FOLDER.
# The weights are converted first. Then the head trains alone, and then everything, the backbone more slowly.
seed_everything: 0
model:
  arch: timm/resnet18.a1_in1k
  pretrained: true
  conv_activation: gcu
  match: true
  optimizer: adamw
  lr: 1e-2
  backbone_lr_scale: 0.01
  freeze_epochs: 2
  freeze_norm_statistics: true  # statistics from a few hundred images make worse features
  weight_decay: 0.01
  schedule: cosine
data:
  dataset: folder
  image_size: 224
  batch_size: 16
  augment: crop_flip
trainer:
  max_epochs: 4
