"""The stage server: one range of layers behind gRPC. Internal."""
