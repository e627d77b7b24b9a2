# The paper's Table 4, reduced, with the controls that say why the rows differ.
#   gcu-zoo sweep sweeps/table4_reduced --out runs/table4_reduced --data.root DIR
program: gcu-zoo
name: table4_reduced
method: grid
metric: {name: val/acc, goal: maximize}
command:
  - ${env}
  - gcu-zoo
  - fit
  - --config=paper/imagenette_reduced
  - ${args}
parameters:
  seed_everything:
    values: [0, 1, 2]
  model.lr:
    values: [0.000001, 0.00003]  # The first is the paper's.
  model:
    values:
      - {conv_activation: relu}
      - {conv_activation: gcu}
      - {conv_activation: swish}
      - {conv_activation: mish}
      - {conv_activation: monotone_gcu}
      - {conv_activation: relu, init_scale: 0.3}
      - {conv_activation: gcu, init_scale: 0.3}
