# deploykit export --recipe kinetics400-tsm-resnet50
#
# The TSM authors' weights, for which they report 71.2% top-1 with this sampling. The project has never run these
# weights: the recipe is tested with random ones in the same layout.
description: Kinetics-400 actions by TSM on ResNet-50, from 8 segments
model: tsm:torchvision:resnet50
checkpoint: https://hanlab18.mit.edu/projects/tsm/models/TSM_kinetics_RGB_resnet50_shift8_blockres_avg_segment8_e50.pth
num_classes: 400
input_size: 224
resize: 256
interpolation: bilinear
sampling: {segments: 8}
max_batch: 4
calibration: {images: 32, generated_images: 16, held_out: 16}
train: {batch_size: 2}
