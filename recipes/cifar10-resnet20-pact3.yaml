# deploykit export --recipe cifar10-resnet20-pact3 --checkpoint resnet20-12fca82f.th --data train10k.npz --val test.npz
description: ResNet-20 for CIFAR-10 with PACT at 3 bits; needs --checkpoint and --data
<<: !include cifar10-resnet20.yaml
quant: pact
bits: 3
calibration: {images: 512, held_out: 250}
gate: {kept: 0.98, repair: false, simulate: true}
train:
  epochs: 10
  batch_size: 64
  lr: 1e-3
  warmup: 0.03
  live_norm: true
  temperature: 4
  features: ^layer3\.\d:relu#2$  # the outputs of the last three blocks
  feature_weight: 1000
  threshold_lr: 1e-3
  threshold_decay: 0.45
  augment: [pad_crop, flip]
  eval_every: 10  # the decay to zero settles the weights, so only the end competes with the start
