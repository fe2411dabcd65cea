"""How many leading tokens of a prompt does each replica hold?"""
