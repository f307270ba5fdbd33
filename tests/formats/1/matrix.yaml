matrix:
  cpu: {torch: none, suite: sample}
