"""Simulates a bash script to find the commands that it would start. Nothing is ever run.

parser.py and words.py turn the text into the tree of syntax.py. interpreter.py walks that tree and records a Command
for each program. A value that only a real run would give is marked, as unknown.py describes, and never guessed.
"""
