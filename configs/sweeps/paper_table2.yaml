# The rows of the paper's Table 2: CIFAR-10. Parts of the recipe are inferred; see paper/cifar10.
#   gcu-zoo sweep sweeps/paper_table2 --out runs/table2 --data.root DIR
program: gcu-zoo
name: paper_table2
method: grid
metric: {name: val/acc, goal: maximize}
command:
  - ${env}
  - gcu-zoo
  - fit
  - --config=paper/cifar10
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
