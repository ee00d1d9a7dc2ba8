"""How good a version's answers are: against labels, or against another version's."""
