# deploykit export --recipe kinetics400-r2plus1d18
#
# torchvision's weights and sampling. The project has never run these weights: the network is tested with random ones.
description: Kinetics-400 actions by R(2+1)D-18, from 5 dense clips
model: torchvision:r2plus1d_18.KINETICS400_V1
max_batch: 5
calibration: {images: 32, generated_images: 16, held_out: 16}
train: {batch_size: 2}
