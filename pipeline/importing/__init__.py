"""Turns the commands of vLLM and TensorRT-LLM into a recipe, and reports where those commands disagree.

importer.py drives these phases:

1. shell/ finds the commands in a script. manifests.py first turns Compose and Kubernetes containers into commands.
2. step_reader.py makes a ScriptStep of each command that starts one of the programs in programs.py.
3. selection.py links the steps, and picks those that the recipe is for.
4. settings.py merges their flags into settings, and mismatches.py finds and fixes their disagreements.
5. recipe.py writes the settings as YAML.
"""
