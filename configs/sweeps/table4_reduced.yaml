# The paper's Table 4, reduced, with controls, each row at the rate that sweeps/table4_rates found for it.
#   gcu-zoo sweep sweeps/table4_reduced --out runs/table4_reduced --data.root DIR
#   gcu-zoo report runs/table4_reduced --select model.lr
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
  model:
    values:
      - {conv_activation: relu, lr: 0.0003}
      - {conv_activation: gcu, lr: 0.0003}
      - {conv_activation: swish, lr: 0.001}
      - {conv_activation: mish, lr: 0.001}
      - {conv_activation: monotone_gcu, lr: 0.0003}
      - {conv_activation: relu, init_scale: 0.3, lr: 0.0003}
      - {conv_activation: gcu, init_scale: 0.3, lr: 0.0003}
