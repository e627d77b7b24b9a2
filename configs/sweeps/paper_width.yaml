# Does GCU need fewer parameters? The paper's CIFAR-10 recipe at three widths.
#   gcu-zoo sweep sweeps/paper_width --out runs/table2 --data.root DIR
# Full width is Table 2's first two rows, so with the same --out those run only once.
program: gcu-zoo
name: paper_width
method: grid
metric: {name: val/acc, goal: maximize}
command:
  - ${env}
  - gcu-zoo
  - fit
  - --config=paper/cifar10
  - ${args}
parameters:
  seed_everything:
    values: [0, 1, 2, 3, 4]
  model.arch_args:
    values: [{width: 0.25}, {width: 0.5}, {}]  # {} is the full width
  model:
    values:
      - {conv_activation: relu, dense_activation: relu}
      - {conv_activation: gcu, dense_activation: relu}
