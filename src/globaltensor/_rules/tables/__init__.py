"""The built-in rules, in a file for each family of operators.

The first example of a rule is the one that the reference shows. The tests run all of them.
"""

from globaltensor._rules.tables import (
    attention,
    images,
    indexing,
    layers,
    pointwise,
    products,
    random,
    reductions,
    resampling,
    shapes,
)

RULES = [
    rule
    for family in (
        pointwise,
        products,
        reductions,
        shapes,
        indexing,
        images,
        resampling,
        layers,
        attention,
        random,
    )
    for rule in family.RULES
]
