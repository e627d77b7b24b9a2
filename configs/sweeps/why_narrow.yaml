# The controls for GCU's lead in a narrow network, each at the rate that sweeps/why_narrow_rates found for it.
# ReLU and GCU themselves are in sweeps/narrow_best_rates.
#   gcu-zoo sweep sweeps/why_narrow --out runs/narrow_best_rates --data.root DIR
#   gcu-zoo report runs/narrow_best_rates --select model.lr
program: gcu-zoo
name: why_narrow
method: grid
metric: {name: val/acc, goal: maximize}
command:
  - ${env}
  - gcu-zoo
  - fit
  - --config=paper/cifar10
  - --model.arch_args.width=0.25
  - --data.val_fraction=0.1
  - ${args}
parameters:
  seed_everything:
    values: [1, 2, 3]  # Seed 0 chose the rates, so it would flatter them.
  model:
    values:
      - {conv_activation: monotone_gcu, lr: 0.00025}
      - {conv_activation: tanh, lr: 0.00025}
      - {conv_activation: relu, init_scale: 0.3, lr: 0.0005}
      - {conv_activation: gcu, init_scale: 0.3, lr: 0.00025}
