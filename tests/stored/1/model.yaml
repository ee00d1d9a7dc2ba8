image:
  size: [224, 224]
  resize: crop
  crop_fraction: 0.875
  filter: bicubic
  color: bgr
  scale: 0..1
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  layout: hwc
  invert: false
  background: white
  fast_decode: true
output: {kind: classes, labels: [no, yes], activation: softmax, threshold: 0.25}
signature: serving_default
graph: {inputs: [input], outputs: [embeddings], constants: {phase_train: false}}
examples: {cat.jpg: yes}
engine: auto
precision: reduced
batch: {max_size: 16, wait_ms: 2}
replicas: {min: 0, max: 4, idle_seconds: 60, target_rows: 8}
gpu: 0.25
versions: {serve: latest 2, labels: {stable: 1}, traffic: {1: 90, 2: 10}}
