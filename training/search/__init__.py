"""Hyperparameter and architecture search with Optuna.

`records`, `space` and `config` import neither torch nor Optuna, so a service can validate a
request. `runner.run_search` executes a search; several processes may run the same one concurrently.
"""
