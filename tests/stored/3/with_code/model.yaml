evaluation: {photos: ../gated/holdout, min_accuracy: 0.9}
