# The rows of the paper's Table 4: Imagenette. Parts of the recipe are inferred; see paper/imagenette.
#   gcu-zoo sweep sweeps/paper_table4 --out runs/table4 --data.root DIR
program: gcu-zoo
name: paper_table4
method: grid
metric: {name: val/acc, goal: maximize}
command:
  - ${env}
  - gcu-zoo
  - fit
  - --config=paper/imagenette
  - ${args}
parameters:
  seed_everything:
    values: [0, 1, 2, 3, 4]
  model:
    values:
      - {conv_activation: relu, dense_activation: relu}
      - {conv_activation: gcu, dense_activation: relu}
      - {conv_activation: gcu, dense_activation: gcu}
      - {conv_activation: swish, dense_activation: swish}
      - {conv_activation: swish, dense_activation: relu}
      - {conv_activation: mish, dense_activation: mish}
      - {conv_activation: mish, dense_activation: relu}
