# deploykit train camvid-fcn-resnet18 --data camvid/train
# deploykit export --checkpoint runs/camvid-fcn-resnet18/best.pt --quant pact --data camvid/train --val camvid/test
description: An FCN on a pretrained ResNet-18 segments CamVid's street scenes; needs --data
model: fcn:resnet18.a1_in1k
num_classes: 11
labels: [sky, building, pole, road, pavement, tree, sign, fence, car, pedestrian, bicyclist]
input_size: [288, 384]
calibration: {held_out: 12}
train:
  epochs: 24
  batch_size: 4
  lr: 1e-3
  weight_decay: 0.02
  augment: [{random_resized_crop: {scale: [0.4, 1], ratio: [1.2, 1.5]}}, flip, {color_jitter: {saturation: 0.2}}]
  eval_every: 8
