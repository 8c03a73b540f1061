"""Mutation testing: makes small changes to converters, plugins and kernels, and sees whether the checks notice.

`campaign.run` is the way in. It lists the mutants (`sources`, `python_rules`, `cuda_rules`), records what each case
executes (`survey`), and tries each mutant on the cases that execute it (`python_trial`, `kernel_trial`, `schedule`).
A mutant exists only in the memory of a worker (`loading`), so no file is ever edited.
"""
