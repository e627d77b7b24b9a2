# The rows of the paper's Table 3: CIFAR-100. Parts of the recipe are inferred; see paper/cifar100.
#   gcu-zoo sweep sweeps/paper_table3 --out runs/table3 --data.root DIR
program: gcu-zoo
name: paper_table3
method: grid
metric: {name: val/acc, goal: maximize}
command:
  - ${env}
  - gcu-zoo
  - fit
  - --config=paper/cifar100
  - ${args}
parameters:
  seed_everything:
    values: [0, 1, 2, 3, 4]
  model:
    values:
      - {conv_activation: relu, dense_activation: relu}
      - {conv_activation: gcu, dense_activation: relu}
      - {conv_activation: swish, dense_activation: swish}
      - {conv_activation: swish, dense_activation: relu}
      - {conv_activation: mish, dense_activation: mish}
      - {conv_activation: mish, dense_activation: relu}
