"""Few combinations of settings that together hold every pair of settings."""

import itertools
import random

TRIES = 30


def covering(factors, applies=lambda name, row: True):
    """Rows of one value for each factor, chosen greedily. A value counts only in a row where its factor `applies`."""
    names, rng = list(factors), random.Random(0)

    def pairs_in(row):
        return set(itertools.combinations([(name, row[name]) for name in names if applies(name, row)], 2))

    def random_row():
        return {name: rng.choice(values) for name, values in factors.items()}

    def improved(row):
        for name in rng.sample(names, len(names)):
            row = max((row | {name: value} for value in factors[name]), key=lambda each: len(pairs_in(each) & missing))
        return row

    missing, rows = set().union(*(pairs_in(random_row()) for _ in range(3000))), []
    while missing:
        best = max((improved(random_row()) for _ in range(TRIES)), key=lambda row: len(pairs_in(row) & missing))
        if pairs_in(best) & missing:
            missing -= pairs_in(best)
            rows.append({name: value for name, value in best.items() if applies(name, best)})
    return rows
