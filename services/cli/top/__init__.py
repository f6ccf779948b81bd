"""`rangeline top`: scrapes metrics, summarises and diagnoses them, and renders one screen."""
