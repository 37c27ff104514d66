# deploykit train bccd-ssd-resnet18 --data bccd/train.json --val bccd/val.json
# deploykit export --checkpoint runs/bccd-ssd-resnet18/best.pt --quant pact --data bccd/train.json --val bccd/test.json
description: SSD on a pretrained ResNet-18 finds blood cells in BCCD; needs --data
model: ssd:resnet18.a1_in1k
num_classes: 3
labels: [RBC, WBC, Platelets]
input_size: [240, 320]
train:
  epochs: 20
  batch_size: 8
  lr: 1e-3
  weight_decay: 0.02
  augment: [{iou_crop: {least_side: 0.7}}, flip, {flip: {axes: vertical}}]
  eval_every: 5
