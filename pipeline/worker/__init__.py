"""A rank's entry point: `python -m pipeline.worker RUN_FOLDER DRIVER_ADDRESS REPLICA`."""
