# deploykit export yolox_nano.onnx --recipe yolox --labels coco.txt --quant ptq --data photos/
description: The preprocessing of Megvii's YOLOX, since its release 0.1.1; name the model too
letterbox: true
pad_at: corner
pad_colour: [114, 114, 114]
interpolation: bilinear
antialias: false
channel_order: bgr
mean: [0, 0, 0]
std: [0.00392156862745098, 0.00392156862745098, 0.00392156862745098]  # 1/255, since it takes levels from 0 to 255
