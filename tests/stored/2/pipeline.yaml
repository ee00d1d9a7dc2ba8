steps:
  - tile: {size: [640, 480], overlap: 0.25}
  - model: faces
    version_label: stable
    threshold: 0.7
  - when: {label: [face]}
  - crop: {margin: 0.1, labels: [face], max_boxes: 20}
  - models: [emotion, emotion-2]
    combine: mean
    top_k: 2
  - python: steps.py:blur_faces
