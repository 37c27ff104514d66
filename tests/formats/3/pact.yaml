data: data.npz
device: cpu
model: tests.formats.micro:micro
quant: pact
train:
  augment:
  - flip
  steps: 4
version: 1
