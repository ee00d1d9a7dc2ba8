steps: [{model: pets}]
