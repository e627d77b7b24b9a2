# The paper's Figures 13 to 15: gradient RMS with ReLU, Leaky ReLU and GCU, on the CIFAR-10 recipe.
#   gcu-zoo sweep sweeps/paper_gradients --out runs/table2 --data.root DIR
# ReLU and GCU are Table 2's first two rows, so with the same --out those run only once.
program: gcu-zoo
name: paper_gradients
method: grid
metric: {name: val/acc, goal: maximize}
command:
  - ${env}
  - gcu-zoo
  - fit
  - --config=paper/cifar10
  - ${args}
parameters:
  model.conv_activation:
    values: [relu, leaky_relu, gcu]
