"""Counts what crosses the middle of a video: python examples/count_cars.py BUNDLE VIDEO [car truck ...]"""

import sys

import supervision as sv

import deploykit

bundle, video, *classes = sys.argv[1:]
width, height = sv.VideoInfo.from_video_path(video).resolution_wh
line = sv.LineZone(sv.Point(0, height // 2), sv.Point(width, height // 2), triggering_anchors=[sv.Position.CENTER])
with deploykit.Predictor(bundle, classes=classes or None) as predictor:
    for result in predictor.predict_frames(video, track=True):
        line.trigger(result.to_supervision())
print(f"{line.in_count} went up, and {line.out_count} went down.")
