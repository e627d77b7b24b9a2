# The short runs that chose Muon for the shipped ResNet-20s: two tries for matched GCU and two for ReLU.
#   gcu-zoo sweep sweeps/zoo_resnet20_muon --out runs/tuning --data.root DIR
program: gcu-zoo
name: zoo_resnet20_muon
method: grid
metric: {name: val/acc, goal: maximize}
command:
  - ${env}
  - gcu-zoo
  - fit
  - --config=zoo/resnet20_gcu_muon_cifar10
  - --trainer.max_epochs=4
  - --data.val_fraction=0.1
  - --trainer.limit_val_batches=1.0
  - --trainer.limit_test_batches=0
  - ${args}
parameters:
  model:
    values:
      - {conv_activation: gcu, match: true, optimizer: muon, lr: 0.01, weight_decay: 0.4}
      - {conv_activation: gcu, match: true, optimizer: sgd, lr: 0.2, weight_decay: 0.002}
      - {conv_activation: relu, match: false, optimizer: muon, lr: 0.01, weight_decay: 0.4}
      - {conv_activation: relu, match: false, optimizer: sgd, lr: 0.2, weight_decay: 0.002}
