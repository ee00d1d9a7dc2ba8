capture: {to: /data/captures, below: 0.7, sample: 0.01, disagreements: true, max_mb: 2000}
