# Logs each finished run or sweep to MLflow too. See docs/reference/records.md.
name: mlflow
uri: null
experiment: null
timeout_s: 20
