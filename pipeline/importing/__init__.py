"""Turns the commands of other tools into a recipe, and says where they disagree.

shell/ finds the commands, steps.py what each states, mismatches.py their disagreements and recipe.py the settings.
"""
