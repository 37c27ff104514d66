# deploykit export --recipe cifar10-resnet20-pact2 --checkpoint resnet20-12fca82f.th --data train10k.npz --val test.npz
description: ResNet-20 for CIFAR-10 with PACT at 2 bits; needs --checkpoint and --data
<<: !include cifar10-resnet20.yaml
quant: pact
bits: 2
calibration: {images: 512, held_out: 250}
gate: {kept: 0.95, repair: false, simulate: true}
train:
  epochs: 36
  batch_size: 64
  lr: 2e-3
  warmup: 0.03
  live_norm: true
  temperature: 4
  features: ^layer3\.\d:relu#2$  # the outputs of the last three blocks
  feature_weight: 1000
  threshold_lr: 1e-3
  threshold_decay: 2.5
  augment: [pad_crop, flip]
  eval_every: 36  # the decay to zero settles the weights, so only the end competes with the start
