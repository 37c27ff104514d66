data: data.npz
device: cpu
model: tests.formats.micro:micro
quant: none
train:
  augment:
  - flip
  steps: 4
version: 1
