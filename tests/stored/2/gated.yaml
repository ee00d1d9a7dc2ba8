evaluation: {photos: holdout/, labels: truth.csv, min_accuracy: 0.9, max_drop: 0.01}
versions:
  traffic: {1: 100}
  shadow: 2
