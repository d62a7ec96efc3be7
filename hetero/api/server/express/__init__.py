"""The express lane: small inferences, answered straight from the connection.

ASGI's task, scope and messages cost more than a small model does. So a request of a familiar kind
goes from the socket to the batcher and back by plain calls. The lane never refuses one: whatever
it has a doubt about goes to the application unread, which alone knows what to say to it.
"""

from hetero.api.server.express.connection import Connection
from hetero.api.server.express.lane import Lane

__all__ = ["Connection", "Lane"]
