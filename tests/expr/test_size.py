"""Guards: wherever they hold, a symbolic result equals the result with plain integers."""

import itertools
import random

from edgefuse import expr as E


def shape_arithmetic(seed, a, b):
    rng, sizes = random.Random(seed), [a, b]
    for _ in range(4):
        x, y, n = rng.choice(sizes), rng.choice(sizes), rng.randint(1, 4)
        steps = [
            lambda x, y, n: x * n - y,
            lambda x, y, n: x * y + n,
            lambda x, y, n: x // y if y else n,
            lambda x, y, n: x % y if y else n,
            lambda x, y, n: E.ceil_div(x, n) * n - x,
            lambda x, y, n: E.smaller(x, y) + E.larger(y, n),
            lambda x, y, n: x if x < y else abs(n - y),
            lambda x, y, n: int(x % n) + y,
            lambda x, y, n: n if x == y else -x,
            lambda x, y, n: E.choose(x, "lt", y, x + n, y) + E.choose(x, "eq", n, y, 0),
        ]
        sizes.append(rng.choice(steps)(x, y, n))
    return sizes


def test_results_are_right_wherever_the_guards_hold():
    reused = 0
    for seed in range(150):
        symbols = E.Symbols()
        first = random.Random(seed).choices(range(8), k=2)
        traced = E.exprs(shape_arithmetic(seed, *map(symbols.declare, "ab", first)))
        for pair in itertools.product(range(8), repeat=2):
            found = dict(zip("ab", pair, strict=True))
            values = {E.symbol(key): n for key, n in found.items()}
            values |= {name: found[key] for name, key in symbols.sources.items()}
            if E.guards_hold(symbols.guards, values):
                reused += list(pair) != first
                assert [E.evaluate_size(x, values) for x in traced] == shape_arithmetic(seed, *pair)
            else:
                assert list(pair) != first
    assert reused > 500


def test_arithmetic_alone_adds_no_guard():
    symbols = E.Symbols()
    size = symbols.declare("a", 10)
    before = len(symbols.guards)
    assert E.hint(E.ceil_div(size * 3 + 1, 4) % 5) == 3
    assert size >= 0
    assert len(symbols.guards) == before


def guesses(*values):
    symbols = E.Symbols()
    return symbols, *(symbols.declare(f"x{n}", k, is_guess=True) for n, k in enumerate(values))


def test_a_requirement_moves_the_guesses_and_is_solved():
    symbols, new, past, total = guesses(5, 7, 100)
    assert E.at_most(new, 3)
    assert E.agree(total, new + past)
    assert E.hint(total) == E.hint(new + past) <= 3 + 7
    assert symbols.findings.solved == {total.expr: (new + past).expr}
    assert not E.agree(new, 4)


def test_a_choice_stays_open_unless_the_guards_rule_on_it():
    _, length = guesses(100)
    assert E.smaller(length, 512).expr.op == "min"
    _, length = guesses(100)
    assert E.at_most(length, 400)
    assert E.smaller(length, 512).expr is length.expr


def test_a_limit_that_only_long_inputs_reach_stays_open():
    _, samples = guesses(16_000)
    assert E.smaller(samples // 320, 1500).expr.op == "min"
