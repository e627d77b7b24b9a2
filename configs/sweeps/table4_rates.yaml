# The rates for sweeps/table4_reduced. Swish and Mish have a fourth, because the third was their best.
#   gcu-zoo sweep sweeps/table4_rates --out runs/table4_rates --data.root DIR
program: gcu-zoo
name: table4_rates
method: grid
metric: {name: val/acc, goal: maximize}
command:
  - ${env}
  - gcu-zoo
  - fit
  - --config=paper/imagenette_reduced
  - ${args}
parameters:
  model:
    values:
      - {conv_activation: relu, lr: 0.0001}
      - {conv_activation: relu, lr: 0.0003}
      - {conv_activation: relu, lr: 0.001}
      - {conv_activation: gcu, lr: 0.0001}
      - {conv_activation: gcu, lr: 0.0003}
      - {conv_activation: gcu, lr: 0.001}
      - {conv_activation: swish, lr: 0.0001}
      - {conv_activation: swish, lr: 0.0003}
      - {conv_activation: swish, lr: 0.001}
      - {conv_activation: swish, lr: 0.003}
      - {conv_activation: mish, lr: 0.0001}
      - {conv_activation: mish, lr: 0.0003}
      - {conv_activation: mish, lr: 0.001}
      - {conv_activation: mish, lr: 0.003}
      - {conv_activation: monotone_gcu, lr: 0.0001}
      - {conv_activation: monotone_gcu, lr: 0.0003}
      - {conv_activation: monotone_gcu, lr: 0.001}
      - {conv_activation: relu, init_scale: 0.3, lr: 0.0001}
      - {conv_activation: relu, init_scale: 0.3, lr: 0.0003}
      - {conv_activation: relu, init_scale: 0.3, lr: 0.001}
      - {conv_activation: gcu, init_scale: 0.3, lr: 0.0001}
      - {conv_activation: gcu, init_scale: 0.3, lr: 0.0003}
      - {conv_activation: gcu, init_scale: 0.3, lr: 0.001}
