"""How well each measure tells right answers from wrong ones. Needs the `eval` extra."""
