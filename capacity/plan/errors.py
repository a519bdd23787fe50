"""The one error that planning raises for input it cannot use."""


class PlanError(ValueError):
    """Its message names the cause, and is meant for the user."""
