# Five seeds of each activation at the rate that sweeps/narrow_rates found for it, scored on the test split.
#   gcu-zoo sweep sweeps/narrow_best_rates --out runs/narrow_best_rates --data.root DIR
#   gcu-zoo report runs/narrow_best_rates --select model.lr
program: gcu-zoo
name: narrow_best_rates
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
    values: [1, 2, 3, 4, 5]  # Seed 0 chose the rates, so it would flatter them.
  model:
    values:
      - {conv_activation: relu, lr: 0.0005}
      - {conv_activation: gcu, lr: 0.00025}
      - {conv_activation: relu, lr: 0.00025}  # ReLU's close second
