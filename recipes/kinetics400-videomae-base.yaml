# deploykit export --recipe kinetics400-videomae-base
#
# Needs the hf extra. The project has never run these weights: a small VideoMAE is tested with random ones.
description: Kinetics-400 actions by VideoMAE-Base, from one dense clip
model: hf:MCG-NJU/videomae-base-finetuned-kinetics
sampling: {frames_per_segment: 16, stride: 4}
max_batch: 2
calibration: {images: 32, generated_images: 16, held_out: 16}
train: {batch_size: 1}
