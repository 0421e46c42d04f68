# The run's folder is its only record.
name: none
