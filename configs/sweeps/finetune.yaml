# A pretrained backbone: untouched, with GCU in its last stage, and with GCU everywhere.
#   gcu-zoo sweep sweeps/finetune --out runs/finetune --data.root DIR
# layer4 is a ResNet's last stage. `gcu-zoo inspect ARCH` names the sites of another backbone.
program: gcu-zoo
name: finetune
method: grid
metric: {name: val/acc, goal: maximize}
command:
  - ${env}
  - gcu-zoo
  - fit
  - --config=finetune
  - ${args}
parameters:
  seed_everything:
    values: [0, 1, 2]
  model:
    values:
      - {conv_activation: native}
      - {conv_activation: gcu, sites: ['layer4.*']}
      - {conv_activation: gcu, sites: null}
