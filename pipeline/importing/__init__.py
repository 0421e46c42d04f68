"""Turns the commands of other tools into a recipe, and says where they disagree.

shell/ finds the commands, in scripts or in the containers of manifests.py. reading.py makes a Step of each,
selection.py picks those that the recipe is for, mismatches.py finds their disagreements and recipe.py the settings.
"""
