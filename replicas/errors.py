"""Why the fleet refuses or fails an operation."""


class FleetError(Exception):
    """The message is for the operator."""


class UnknownReplica(FleetError):
    pass


class LastReplica(FleetError):
    """The operation would leave a model without a ready replica."""


class RestartFailed(FleetError):
    pass


class Conflict(FleetError):
    """The model is in no state for this operation."""
