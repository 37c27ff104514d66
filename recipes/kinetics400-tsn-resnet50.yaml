# deploykit export --recipe kinetics400-tsn-resnet50
#
# The TSM authors' baseline, for which they report 68.8% top-1 with this sampling. The project has never run these
# weights: the recipe is tested with random ones in the same layout.
description: Kinetics-400 actions by TSN on ResNet-50, from 8 segments
<<: !include kinetics400-tsm-resnet50.yaml
model: tsn:torchvision:resnet50
checkpoint: https://hanlab18.mit.edu/projects/tsm/models/TSM_kinetics_RGB_resnet50_avg_segment5_e50.pth
