"""Which tokens a sequence may draw next: grammars, thinking budgets and bans. Imports no torch."""
