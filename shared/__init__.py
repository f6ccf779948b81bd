"""Domain code that training and all services use. No module here imports torch."""
