"""The built-in rules, in a file for each family of operators.

The first example of a rule is the one that the reference shows. The tests run all of them.
"""

import pkgutil
from importlib import import_module

RULES = [
    rule
    for family in pkgutil.iter_modules(__path__)
    for rule in import_module(f"{__name__}.{family.name}").RULES
]
