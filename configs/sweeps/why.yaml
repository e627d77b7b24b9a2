# Why does GCU win, or lose? It runs beside its monotone twin and tanh, and with an equal start, each at three rates.
#   gcu-zoo sweep sweeps/why --out runs/why --jobs 2 --data.dataset folder --data.root photos
#   gcu-zoo report runs/why --select model.lr
program: gcu-zoo
name: why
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
  model.lr:
    values: [0.0003, 0.001, 0.003]
  model:
    values:
      - {conv_activation: relu}
      - {conv_activation: gcu}
      - {conv_activation: monotone_gcu}
      - {conv_activation: tanh}
      - {conv_activation: relu, init_scale: 0.3}
      - {conv_activation: gcu, init_scale: 0.3}
