"""What routers and stages share. The gRPC messages in `v1` are public; the Python helpers are internal."""

VERSION = "0.1.0"

# Raised when a router and a stage could misread each other's messages.
PROTOCOL_REVISION = 1
