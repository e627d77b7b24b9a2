# One learning rate for all is an unfair test: give each activation its best, chosen on validation.
#   gcu-zoo sweep sweeps/learning_rates --out runs/learning_rates
#   gcu-zoo report runs/learning_rates --select model.lr
program: gcu-zoo
name: learning_rates
method: grid
metric: {name: val/acc, goal: maximize}
command:
  - ${env}
  - gcu-zoo
  - fit
  - --config=quickstart
  - ${args}
parameters:
  seed_everything:
    values: [0, 1, 2]
  model.conv_activation:
    values: [relu, gcu, swish]
  model.lr:
    values: [0.0003, 0.001, 0.003, 0.01, 0.03]
