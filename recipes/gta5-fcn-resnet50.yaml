# deploykit train gta5-fcn-resnet50 --data gta5
# The folder holds `images` and `labels`. This recipe has never been run in full: only a few steps, on made-up frames.
description: An FCN on a pretrained ResNet-50 for GTA5, with Cityscapes' 19 classes; not run in full; needs --data
model: fcn:resnet50.a1_in1k
num_classes: 19
labels: [road, sidewalk, building, wall, fence, pole, traffic light, traffic sign, vegetation, terrain, sky, person,
  rider, car, truck, bus, train, motorcycle, bicycle]
input_size: [576, 1024]
calibration: {held_out: 500}
train:
  epochs: 20
  batch_size: 8
  lr: 3e-4
  weight_decay: 0.02
  warmup: 0.02
  workers: 8
  augment: [{random_resized_crop: {scale: [0.3, 1], ratio: [1.6, 2]}}, flip, color_jitter]
