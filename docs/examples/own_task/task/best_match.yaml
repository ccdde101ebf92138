# Average the tokens that match the query
_target_: best_match.BestMatch
features: 3  # the columns that decide a match
seed: 0  # the data
