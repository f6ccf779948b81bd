"""What clients and servers share: conversions, status codes, job records and metric names."""
