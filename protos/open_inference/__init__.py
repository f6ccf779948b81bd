"""The Open Inference Protocol. Only inference imports it: other copies' stubs conflict."""
