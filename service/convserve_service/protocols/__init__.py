"""The ways to ask for a prediction. Each is a thin adapter on `admission`, so all share its limits and metrics."""
