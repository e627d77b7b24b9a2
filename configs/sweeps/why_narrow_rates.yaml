# The controls for GCU's lead in a narrow network: first each one's best rate, as in sweeps/narrow_rates.
#   gcu-zoo sweep sweeps/why_narrow_rates --out runs/narrow_rates --data.root DIR
program: gcu-zoo
name: why_narrow_rates
method: grid
metric: {name: val/acc, goal: maximize}
command:
  - ${env}
  - gcu-zoo
  - fit
  - --config=paper/cifar10
  - --model.arch_args.width=0.25
  - --data.val_fraction=0.1
  - --trainer.limit_test_batches=0
  - ${args}
parameters:
  model.lr:
    values: [0.0001, 0.00025, 0.0005]
  model:
    values:
      - {conv_activation: monotone_gcu}
      - {conv_activation: tanh}
      - {conv_activation: relu, init_scale: 0.3}
      - {conv_activation: gcu, init_scale: 0.3}
