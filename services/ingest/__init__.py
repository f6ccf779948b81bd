"""The ingest service: preprocesses frames and appends them to their model version's queue."""
