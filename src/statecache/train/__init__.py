"""Training. loop.py runs a recipe (recipe.py) on one of three tasks (task.py):

composition.py   answer from composed states; data/ makes its examples, builtin/ its new models
choice.py        Set-LLM's multiple choice
reader/          turn a transformer into a reader, and tune its adapter and pointer

router.py needs no loop: it fits a frozen model's weighers in closed form.
"""
