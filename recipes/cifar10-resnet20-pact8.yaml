# deploykit export --recipe cifar10-resnet20-pact8 --checkpoint resnet20-12fca82f.th --data train10k.npz --val test.npz
description: ResNet-20 for CIFAR-10 with PACT at 8 bits; needs --checkpoint and --data
<<: !include cifar10-resnet20.yaml
quant: pact
bits: 8
calibration: {images: 512, held_out: 250}
gate: {kept: 0.99, repair: false, simulate: true}
train:
  epochs: 1
  batch_size: 64
  lr: 1e-5
  warmup: 0.03
  live_norm: false
  temperature: 4
  threshold_lr: 3e-4
  threshold_decay: 1e-4
  augment: [pad_crop, flip]
  eval_every: 1
