# The short runs that chose the recipes of the shipped VGG-16s: four tries for GCU and four for ReLU.
#   gcu-zoo sweep sweeps/zoo_vgg16 --out runs/tuning --data.root DIR
program: gcu-zoo
name: zoo_vgg16
method: grid
metric: {name: val/acc, goal: maximize}
command:
  - ${env}
  - gcu-zoo
  - fit
  - --config=zoo/vgg16_bn_gcu_imagenette
  - --trainer.max_epochs=12
  - --data.val_fraction=0.1
  - --trainer.limit_val_batches=1.0
  - --trainer.limit_test_batches=0
  - ${args}
parameters:
  model.conv_activation:
    values: [gcu, relu]
  model.lr:
    values: [0.001, 0.004]
  model:
    values:
      - {arch: vgg16, init_scale: 0.3}
      - {arch: vgg16_bn, init_scale: null}
