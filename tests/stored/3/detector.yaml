image: {resize: stretch-crop, crop_fraction: 0.875}
output: {layout: end2end, task: pose, landmark_format: xyv}
