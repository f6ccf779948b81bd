"""What every server needs: gRPC handlers, authorisation, limits, metrics and Redis clients."""
