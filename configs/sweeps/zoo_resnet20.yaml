# The short runs that chose the shipped ResNet-20s' recipes: six tries for GCU and six for ReLU.
#   gcu-zoo sweep sweeps/zoo_resnet20 --out runs/tuning --data.root DIR
program: gcu-zoo
name: zoo_resnet20
method: grid
metric: {name: val/acc, goal: maximize}
command:
  - ${env}
  - gcu-zoo
  - fit
  - --config=zoo/resnet20_relu_cifar10
  - --trainer.max_epochs=3
  - --data.val_fraction=0.1
  - --trainer.limit_val_batches=1.0
  - --trainer.limit_test_batches=0
  - ${args}
parameters:
  model:
    values:
      - {conv_activation: gcu, sites: [stem_act, "*.branch_act"], lr: 0.2}
      - {conv_activation: gcu, sites: [stem_act, "*.branch_act"], lr: 0.4}
      - {conv_activation: gcu, sites: [stem_act, "*.branch_act"], optimizer: adamw, lr: 0.01, weight_decay: 0.05}
      - {conv_activation: gcu, optimizer: adamw, lr: 0.01, weight_decay: 0.05}
      - {conv_activation: gcu, sites: ["*.branch_act"], lr: 0.2, norm_weight_decay: 0.0005, norm_scale: 0.3}
      - {conv_activation: gcu, sites: ["*.branch_act"], lr: 0.2, norm_weight_decay: 0.0005, norm_scale: 0.5}
      - {conv_activation: relu, lr: 0.1}
      - {conv_activation: relu, lr: 0.2}
      - {conv_activation: relu, lr: 0.4}
      - {conv_activation: relu, optimizer: adamw, lr: 0.01, weight_decay: 0.05}
      - {conv_activation: relu, lr: 0.2, norm_weight_decay: 0.0005}
      - {conv_activation: relu, lr: 0.4, norm_weight_decay: 0.0005}
