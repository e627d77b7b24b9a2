# Is GCU's lead in a narrow network only a larger effective step? First find each activation's best rate.
#   gcu-zoo sweep sweeps/narrow_rates --out runs/narrow_rates --data.root DIR
# A tenth of the training set is held out to choose on, and the test split isn't scored.
program: gcu-zoo
name: narrow_rates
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
    values: [0.0001, 0.00025, 0.0005, 0.001, 0.002]
  model.conv_activation:
    values: [relu, gcu]
