"""Follows a shell script on paper, to learn which commands it would run. Nothing is ever run."""
