# torchrun --nproc-per-node 8 -m deploykit train coco-ssd-resnet50 --data coco/annotations/instances_train2017.json
# This recipe has never been run in full: only a few steps, on a CPU. Its class names come from the data.
description: SSD300 on a pretrained ResNet-50 for COCO, with the DALI loader; not run in full; needs --data
model: ssd:resnet50.a1_in1k
num_classes: 80
calibration: {held_out: 2000}
train:
  epochs: 65
  batch_size: 32
  optimizer: sgd
  lr: 2e-2  # for eight processes; scale it with their number
  weight_decay: 5e-4
  schedule: piecewise
  milestones: [0.66, 0.83]
  warmup: 0.01
  loader: dali
  augment: [iou_crop, flip, {color_jitter: {brightness: 0.125, contrast: 0.5, saturation: 0.5, hue: 0.05}}]
  eval_every: 5
