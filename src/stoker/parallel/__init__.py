"""One rank's share of a model, and what it exchanges with the others.

A family builds whole blocks, and knows nothing of this. `splitting` says what a rank keeps of one,
`loading` reads only that, and `decoder` hands the blocks ops that add up the ranks' results.
"""
