"""What outlives the server: specs, weights and the journal of training steps."""

from hetero.service.state.folder import StateFolder
from hetero.service.state.store import Given, Record, Store

__all__ = ["Given", "Record", "StateFolder", "Store"]
