"""Building Python extensions: `prepare` decides, and `inside` and `compile` do as its BuildSpec says."""
