model: {arch_args: {width: 0.05}, schedule: constant}
data: {dataset: digits, image_size: 12, val_fraction: 0.15}
trainer: {max_epochs: 1, limit_train_batches: 2, precision: 32-true, accelerator: cpu}
feature_maps: {every_n_epochs: 0}
