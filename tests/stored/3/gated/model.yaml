image: {scale: 0..1}
output: {tensor: scores, labels: [dark, light]}
evaluation: {photos: holdout, min_accuracy: 0.9, max_drop: 0.01}
