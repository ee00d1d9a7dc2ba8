module: layers.py
lambdas: {lambda_1: normalize}
engine: onnxruntime
image:
  scale: 0..1
  filter: nearest
output: {layout: yolov8, nms: 0.3, landmarks: points, landmark_format: yyxx}
